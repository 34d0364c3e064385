"""A policy as an ONNX file, which is checked against `predict` before it is kept."""

import contextlib
import dataclasses
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxscript import optimizer

from rl_training.errors import InputError, TrainingError, describe
from rl_training.export.graph import MEMORY, PolicyGraph, input_dtypes, input_name
from rl_training.policy.policy import Policy
from rl_training.policy.stages import Affine, Standardize
from rl_training.spaces.actions import BoxActions, DiscreteActions
from rl_training.spaces.leaves import Categories, Numbers, Pixels
from rl_training.spaces.observations import Place, nested
from rl_training.storage.atomic import replacing

ROUNDS, ROWS = 10, 100  # a recurrent policy carries its memory from round to round
TOLERANCE = 1e-3  # of an output's scale

_REFUSAL = "A reading is NaN, infinite or outside its space, or the mask allows no action"

Feed = dict[str, np.ndarray]


def _spread(policy: Policy) -> dict[Place, tuple[Any, Any]]:
    """The mean and the deviation of the readings, where the policy's first step shows them."""
    wrappers, normalizer, found = policy.wrappers, policy.normalizer, {}
    if wrappers.stages.each:
        first, own = wrappers.stages.each[0], wrappers.wrapping.stages[0]
        if isinstance(first, Affine):
            return {(): (-np.divide(own["offset"], own["gain"]), 1 / np.array(own["gain"]))}
        return {(): first.moments(wrappers.statistics())} if isinstance(first, Standardize) else {}
    start = 0
    for place, leaf in policy.observations.leaves.items():
        if normalizer is not None and not isinstance(leaf, Pixels):
            moments, start = np.array(normalizer.moments()), start + leaf.size
            if isinstance(leaf, Numbers) and normalizer.is_on and normalizer.count > 1:
                found[place] = tuple(moments[:, start - leaf.size : start].reshape(2, *leaf.shape))
    return found


def _readings(policy: Policy, rng: np.random.Generator) -> dict[Place, np.ndarray]:
    """Random ones. Numbers are spread like those of training, where that is known."""
    spread, parts = _spread(policy), dict[Place, np.ndarray]()
    for place, dtype in input_dtypes(policy).items():
        leaf = policy.readings.leaves[place]
        shape = (ROWS, *leaf.shape)
        if isinstance(leaf, Categories):
            values = rng.integers(leaf.counts, size=shape) + leaf.starts
        elif isinstance(leaf, Pixels) or dtype is np.uint8:
            values = rng.integers(getattr(leaf, "high", 255) + 1, size=shape)
        elif policy.observations.layout.images and policy.wrappers.readings is not None:
            mean, deviation = spread.get(place, (0, 1))  # they may become an image, from 0 to 1
            values = mean + deviation * rng.integers(1, 255, size=shape) / 255
        else:
            mean, deviation = spread.get(place, (0, 1))
            values = mean + deviation * rng.normal(size=shape)
        parts[place] = values.astype(dtype)
    return parts


def _add_masks(feed: Feed, policy: Policy, graph: PolicyGraph, rng: np.random.Generator) -> Any:
    """Put random masks into `feed`, and return them as `predict` takes them."""
    actions, names = policy.actions, graph.mask_names
    if not names or not isinstance(actions, DiscreteActions):
        return None
    parts = [rng.random((ROWS, side)) < 0.6 for side in actions.sides]
    for part in parts:
        part[np.arange(ROWS), rng.integers(part.shape[1], size=ROWS)] = True
    masks, joined = tuple(parts) if len(parts) > 1 else parts[0], np.hstack(parts)
    combined = np.asarray(joined[:, actions.joined_columns].all(-1))
    if len(names) == 1:
        parts = [combined if feed.get(names[0], combined).shape == combined.shape else joined]
    for name, part in zip(names, parts, strict=True):
        like = feed.get(name, part)
        feed[name] = part.reshape(like.shape).astype(like.dtype)
    return masks


def _feed(policy: Policy, graph: PolicyGraph, rng: np.random.Generator) -> Feed:
    feed = {input_name(place): values for place, values in _readings(policy, rng).items()}
    if graph.memory_size:
        feed[MEMORY] = np.zeros((ROWS, graph.memory_size), np.float32)
    return feed


def _relative(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / (np.abs(expected).max() or 1.0))


def _largest_difference(policy: Policy, graph: PolicyGraph, path: Path) -> float:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    carried: Feed = {}
    policy, repeat = dataclasses.replace(policy), policy.past.repeat  # with no past
    skips = policy.wrappers.stages.skips or repeat > 1
    rng, differences = np.random.default_rng(0), []
    for _ in range(ROUNDS + repeat - 1):
        feed = _feed(policy, graph, rng) | carried
        mask = _add_masks(feed, policy, graph, rng)
        found = dict(zip(graph.output_names, session.run(None, feed), strict=True))
        obs, expected = nested({at: feed[input_name(at)] for at in policy.readings.leaves}), {}
        if "q_values" in found:
            expected["q_values"] = policy.q_values(obs)
        if "support" in found:
            expected["support"], expected["probabilities"] = policy.return_distribution(obs)
        action = policy.predict(obs, mask=mask)
        if "q_values" in found and not skips:  # rounding may break a near tie the other way
            pair = found["action"], action
            both = [policy.actions.encode_batch(x, ROWS, "action")[:, 0] for x in pair]
            found["action"], action = expected["q_values"][np.arange(ROWS), np.array(both, int)]
        elif action.dtype.kind != "f":  # or may put a half on its other side
            action = np.where(np.mean(found["action"] != action) <= 0.01, found["action"], action)
        if isinstance(commands := policy.commands, BoxActions):  # each on the scale of its range
            errors = np.abs(found["action"].astype(float) - action)
            differences.append((errors / commands.half_range).max())
        else:
            expected["action"] = action
        differences += [_relative(found[name].astype(float), expected[name]) for name in expected]
        if "next_memory" in found:
            carried = {MEMORY: found["next_memory"]}
    return float(np.max(differences))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on its own workings, which a user can do nothing about."""
    found = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(found)


def export(policy: Policy, output: Path, masked: bool) -> tuple[PolicyGraph, float]:
    """Write the policy, and return its graph and its largest difference from `predict`."""
    policy.wrappers.require_held()
    if masked and policy.actions.continuous:
        raise InputError("--action-mask needs discrete actions, and these are continuous.")
    graph = PolicyGraph(policy, masked).eval()
    feed = _feed(policy, graph, rng := np.random.default_rng(0))
    _add_masks(feed, policy, graph, rng)
    example = tuple(torch.from_numpy(feed[name]) for name in graph.input_names)
    batch = torch.export.Dim("batch")
    with replacing(output) as new:
        try:
            with _quietly(), policy.executor.learner.greedy_weights():
                program = torch.onnx.export(
                    graph,
                    example,
                    input_names=graph.input_names,
                    output_names=graph.output_names,
                    dynamic_shapes=(tuple({0: batch} for _ in example),),
                    dynamo=True,
                    optimize=False,  # it would drop small constants, taking x + 1e-8 for x
                )
                assert program is not None
                optimizer.inline(program.model)
                optimizer.fold_constants(program.model)
                optimizer.remove_unused_nodes(program.model)
                model = program.model_proto  # it reads the weights
        except Exception as error:
            cause = describe(error.__cause__ or error).partition("\n")[0]
            raise TrainingError(f"This policy cannot be put into ONNX. {cause}") from None
        for node in model.graph.node:
            del node.metadata_props[:]  # stack traces, with the paths of this machine
        # A runtime's error names the node that failed.
        lookups = [node for node in model.graph.node if node.op_type == "Gather"]
        next(node for node in reversed(lookups) if "index_select" in node.name).name = _REFUSAL
        new.write_bytes(model.SerializeToString())
        difference = _largest_difference(policy, graph, new)
        if not difference <= TOLERANCE:
            raise TrainingError(
                f"The exported policy differs from predict by {difference:.2g} of an output's "
                f"scale, so {output} was not written."
            )
    return graph, difference
