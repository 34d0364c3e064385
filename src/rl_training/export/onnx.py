"""A policy as an ONNX file, which is checked against `predict` before it is kept."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from rl_training.agents.agent import Agent
from rl_training.envs.actions import DiscreteActions
from rl_training.envs.leaves import Categories, Leaf, Pixels
from rl_training.errors import InputError, TrainingError, describe
from rl_training.export.graph import MEMORY, PolicyGraph, input_dtype, input_name
from rl_training.storage.atomic import replacing

ROUNDS, ROWS = 10, 100  # a recurrent policy carries its memory from round to round
TOLERANCE = 1e-3  # of an output's scale

Feed = dict[str, np.ndarray]


def _made_up(leaf: Leaf, rng: np.random.Generator) -> np.ndarray:
    shape = (ROWS, *leaf.shape)
    if isinstance(leaf, Categories):
        return rng.integers(leaf.counts, size=shape) + leaf.starts
    return (
        rng.integers(leaf.high + 1, size=shape)
        if isinstance(leaf, Pixels)
        else rng.normal(size=shape)
    )


def _add_masks(feed: Feed, agent: Agent, graph: PolicyGraph, rng: np.random.Generator) -> Any:
    """Put random masks into `feed`, and return them as `predict` takes them."""
    actions, names = agent.actions, graph.mask_names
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


def _feed(agent: Agent, graph: PolicyGraph, rng: np.random.Generator) -> Feed:
    """Random inputs. Numbers are spread like those of training, where that is known."""
    feed: Feed = {}
    start, normalizer = 0, agent.normalizer
    for place, leaf in agent.observations.leaves.items():
        values = _made_up(leaf, rng)
        if not isinstance(leaf, Pixels):
            if normalizer is not None and not isinstance(leaf, Categories):
                shift, scale = normalizer.scaling[:, start : start + leaf.size].reshape(
                    2, *leaf.shape
                )
                values = values / scale + shift
            start += leaf.size
        feed[input_name(place)] = values.astype(input_dtype(leaf))
    if MEMORY in graph.input_names:
        feed[MEMORY] = np.zeros((ROWS, agent.executor.learner.memory_size), np.float32)
    return feed


def _observation(agent: Agent, feed: Feed) -> Any:
    """The feed's batch as `predict` takes it. Mappings do for tuples too."""
    root: dict[Any, Any] = {}
    for place in agent.observations.leaves:
        node, (*parents, last) = root, ("obs", *place)
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = feed[input_name(place)]
    return root["obs"]


def _relative(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / max(1.0, np.abs(expected).max()))


def _largest_difference(agent: Agent, graph: PolicyGraph, path: Path) -> float:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    carried: Feed = {}
    rng, differences = np.random.default_rng(0), []
    for _ in range(ROUNDS):
        feed = _feed(agent, graph, rng) | carried
        mask = _add_masks(feed, agent, graph, rng)
        found = dict(zip(graph.output_names, session.run(None, feed), strict=True))
        obs, expected = _observation(agent, feed), {}
        if "q_values" in found:
            expected["q_values"] = agent.q_values(obs)
        if "support" in found:
            expected["support"], expected["probabilities"] = agent.return_distribution(obs)
        action = agent.predict(obs, action_mask=mask)
        if "q_values" in found:  # rounding may break a near tie the other way
            both = [
                agent.actions.encode_batch(a, ROWS, "action")[:, 0]
                for a in (found["action"], action)
            ]
            found["action"], action = expected["q_values"][np.arange(ROWS), np.array(both, int)]
        elif action.dtype.kind != "f":  # or may put a half on its other side
            action = np.where(np.mean(found["action"] != action) <= 0.01, found["action"], action)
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


def export(agent: Agent, output: Path, masked: bool) -> tuple[PolicyGraph, float]:
    """Write the policy, and return its graph and its largest difference from the agent."""
    if masked and agent.actions.continuous:
        raise InputError("--action-mask needs discrete actions, and these are continuous.")
    graph = PolicyGraph(agent, masked or agent.masked).eval()
    feed = _feed(agent, graph, rng := np.random.default_rng(0))
    _add_masks(feed, agent, graph, rng)
    example = tuple(torch.from_numpy(feed[name]) for name in graph.input_names)
    batch = torch.export.Dim("batch")
    with replacing(output) as new:
        try:
            with _quietly(), agent.executor.learner.greedy_weights():
                program = torch.onnx.export(
                    graph,
                    example,
                    input_names=graph.input_names,
                    output_names=graph.output_names,
                    dynamic_shapes=(tuple({0: batch} for _ in example),),
                    dynamo=True,
                )
                assert program is not None
                model = program.model_proto  # it reads the weights
        except Exception as error:
            cause = describe(error.__cause__ or error).partition("\n")[0]
            raise TrainingError(f"This policy cannot be put into ONNX. {cause}") from None
        for node in model.graph.node:
            del node.metadata_props[:]  # stack traces, with the paths of this machine
        new.write_bytes(model.SerializeToString())
        difference = _largest_difference(agent, graph, new)
        if not difference <= TOLERANCE:
            raise TrainingError(
                f"The exported policy differs from predict by {difference:.2g} of an output's "
                f"scale, so {output} was not written."
            )
    return graph, difference
