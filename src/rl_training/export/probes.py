"""Random readings and masks, and how far an exported policy's answers are from `predict`'s."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_training.errors import TrainingError
from rl_training.export.graph import MEMORY, PolicyGraph, input_dtypes, input_name
from rl_training.policy.policy import Policy
from rl_training.policy.stages import Affine, Standardize
from rl_training.spaces.leaves import Categories, Numbers, Pixels
from rl_training.spaces.nesting import Place, nested
from rl_training.spaces.plain_actions import BoxActions, DiscreteActions

ROUNDS, ROWS = 10, 100  # a policy carries its memory from round to round
_TIES = 0.01  # the share of choices that rounding may make otherwise

Feed = dict[str, np.ndarray]
Exported = Callable[[Feed], Feed]  # its `action` has the entries (N, size) of all parts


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


def random_feed(policy: Policy, graph: PolicyGraph, rng: np.random.Generator) -> tuple[Feed, Any]:
    """The graph's inputs as episodes start, and their masks as `predict` takes them."""
    feed = {input_name(place): values for place, values in _readings(policy, rng).items()}
    if graph.memory_size:
        feed[MEMORY] = np.zeros((ROWS, graph.memory_size), np.float32)
    return feed, _add_masks(feed, policy, graph, rng)


def _relative(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max(initial=0) / (np.abs(expected).max(initial=0) or 1))


def _ranges(graph: PolicyGraph) -> np.ndarray:
    """Of each entry of a command, or 0 for one that takes whole numbers."""
    ranges = np.zeros(graph.parts.size)
    for part in graph.parts:
        if isinstance(part.kind, BoxActions) and part.dtype.kind == "f":
            ranges[part.entries] = 2 * part.kind.half_range.astype(float).ravel()
    return ranges


def _largest_difference(
    policy: Policy, graph: PolicyGraph, exported: Exported, span: float
) -> float:
    """Rounding may break a near tie the other way. That row then has another past, and is left."""
    policy, repeat = dataclasses.replace(policy), policy.past.repeat  # with no past
    has_values = not (policy.actions.continuous or policy.wrappers.stages.skips or repeat > 1)
    rng, ranges, rows = np.random.default_rng(0), span * _ranges(graph), np.arange(ROWS)
    carried, alike, differences = Feed(), np.ones(ROWS, bool), [0.0]
    for _ in range(ROUNDS + repeat - 1):
        feed, mask = random_feed(policy, graph, rng)
        found = exported(feed | carried)
        obs, expected = nested({at: feed[input_name(at)] for at in policy.readings.leaves}), {}
        if not policy.actions.continuous:
            expected["q_values"] = policy.q_values(obs)
        if "support" in found:
            support, expected["probabilities"] = policy.return_distribution(obs)
            if support.ndim > 1:
                expected["support"] = support
            else:
                differences.append(_relative(found["support"], support))
        differences += [
            _relative(found[x][alike], expected[x][alike]) for x in expected.keys() & found
        ]
        action = graph.parts.flatten(policy.predict(obs, mask=mask), ROWS, "action")
        errors = np.abs(found["action"] - action)[alike]
        differences.append((errors[:, ranges > 0] / ranges[ranges > 0]).max(initial=0))
        if has_values:
            both = (graph.parts.nest(entries) for entries in (found["action"], action))
            chosen = [policy.actions.encode_batch(x, ROWS, "action")[:, 0] for x in both]
            differences.append(
                _relative(*expected["q_values"][rows, np.array(chosen, int)][:, alike])
            )
        elif (errors[:, ranges == 0] != 0).any(1).sum() > _TIES * ROWS:
            differences.append(1.0)
        if graph.memory_size:
            carried = {MEMORY: found["next_memory"]}
            alike &= (found["action"] == action)[:, ranges == 0].all(1)
    return float(np.max(differences))


def checked(
    policy: Policy, graph: PolicyGraph, exported: Exported, tolerance: float, span: float = 1.0
) -> float:
    """The largest difference from `predict`, as a share of an output's scale.

    An action's scale is `span` times its range.
    """
    if not (difference := _largest_difference(policy, graph, exported, span)) <= tolerance:
        raise TrainingError(
            f"The exported policy differs from predict by {difference:.2g} of an output's scale, "
            "so it was not written."
        )
    return difference
