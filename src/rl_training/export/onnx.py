"""A policy as an ONNX file, which is checked against `predict` before it is kept."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxscript import optimizer

from rl_training.errors import TrainingError, describe
from rl_training.export.graph import PolicyGraph
from rl_training.export.probes import ROWS, Exported, Feed, checked, random_feed
from rl_training.policy.policy import Policy
from rl_training.storage.atomic import replacing

TOLERANCE = 1e-3  # of half an action's range, or of another output's scale

_REFUSAL = "A reading is NaN, infinite or outside its space, or the mask allows no action"


def _loaded(graph: PolicyGraph, path: Path) -> Exported:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(feed: Feed) -> Feed:
        found = dict(zip(graph.output_names, session.run(None, feed), strict=True))
        parts = [found[name].reshape(ROWS, -1) for name in graph.action_names]
        return found | {"action": np.hstack(parts, dtype=float)}

    return run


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
    graph = PolicyGraph(policy, masked).eval()
    feed, _ = random_feed(policy, graph, np.random.default_rng(0))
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
        lookups = [
            x for x in model.graph.node if x.op_type == "Gather" and "index_select" in x.name
        ]
        for number, node in enumerate(lookups[-len(graph.action_names) :]):
            node.name = _REFUSAL + " " * number  # no two may have one name
        new.write_bytes(model.SerializeToString())
        difference = checked(policy, graph, _loaded(graph, new), TOLERANCE, span=0.5)
    return graph, difference
