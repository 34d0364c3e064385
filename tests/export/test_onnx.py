from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rl_training import C51Agent, SACAgent
from rl_training.export import graph
from tests.helpers import ROOT, is_continuous, python
from tests.tasks import Sampler

VECTOR = spaces.Box(-5, 20, (3,))
BOX = spaces.Box(np.float32([2, -300]), np.float32([10, -100]))


def exported(cli, model, *flags):
    model.save("model")
    outcome = cli("export", "--checkpoint", "model", *flags)
    assert outcome.status == 0, outcome.err
    assert str(ROOT).encode() not in Path("policy.onnx").read_bytes()
    session = onnxruntime.InferenceSession("policy.onnx")
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def sampled(space, rows=1000):
    batch = batch_space(space, rows)
    batch.seed(0)
    return batch.sample()


def test_every_algorithm_agrees_with_predict(cli, small, algo):
    actions = BOX if is_continuous(algo) else spaces.Discrete(3, start=-1)
    model = small(
        algo, {"normalize_obs": True, "layer_norm": True}, env=lambda: Sampler(VECTOR, actions)
    )
    model.learn()
    policy, obs = exported(cli, model), sampled(VECTOR)
    found = policy({"obs": obs})
    np.testing.assert_allclose(found["action"], model.predict(obs), rtol=1e-5)
    assert actions.contains(policy({"obs": obs[:1]})["action"][0])
    if not is_continuous(algo):
        np.testing.assert_allclose(found["q_values"], model.q_values(obs), atol=1e-5)
    assert ("support" in found) == (algo in ("c51", "rainbow", "qr_dqn", "iqn"))
    if "support" in found:
        support, probabilities = model.return_distribution(obs)
        np.testing.assert_allclose(found["support"], support, atol=1e-5)
        np.testing.assert_allclose(found["probabilities"], probabilities, atol=1e-5)
    if "support" in found:
        for name, expected in zip(
            ("support", "probabilities"), model.return_distribution(obs), strict=True
        ):
            np.testing.assert_allclose(found[name], expected, atol=1e-5)


def test_averaged_weights_are_the_ones_exported(cli, small):
    model = small("dqn", {"weight_averaging": 50}, env=lambda: Sampler(VECTOR))
    model.learn()
    policy, obs = exported(cli, model), sampled(VECTOR)
    found, latest = policy({"obs": obs})["q_values"], model.agent.networks["q"](torch.tensor(obs))
    np.testing.assert_allclose(found, model.q_values(obs), atol=1e-5)
    assert np.abs(found - latest.detach().numpy()).max() > 1e-3


@pytest.mark.parametrize("recurrent", ["lstm", "gru"])
def test_memory_and_masks_are_inputs(cli, small, recurrent):
    model = small("c51", {"recurrent": recurrent}, env=lambda: Sampler(VECTOR, masked="info"))
    model.learn(40)
    policy, memory = (
        exported(cli, model),
        np.zeros((50, 14 if recurrent == "lstm" else 7), np.float32),
    )
    for step, obs in enumerate(sampled(VECTOR).reshape(20, 50, 3)):
        mask = np.tile(np.arange(3) != step % 3, (50, 1))
        found = policy({"obs": obs, "action_mask": mask, "memory": memory})
        np.testing.assert_allclose(found["q_values"], model.q_values(obs), atol=1e-5)
        np.testing.assert_array_equal(found["action"], model.predict(obs, action_mask=mask))
        memory = found["next_memory"]


@pytest.mark.parametrize(
    ("algo", "kwargs", "actions"),
    [
        ("dqn", {"normalize_obs": True}, spaces.MultiDiscrete([2, 3], start=[1, -1])),
        ("td3", {"critic": "categorical", "embedding_size": 4}, spaces.Box(0, 9, (2, 2), np.int32)),
    ],
)
def test_each_part_of_an_observation_is_an_input(cli, small, algo, kwargs, actions):
    space = spaces.Dict(
        image=spaces.Box(0, 255, (12, 10, 3), np.uint8),
        grid=spaces.Box(0, 1, (4, 6, 6), bool),
        pair=spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[5, 0]), VECTOR]),
    )
    model = small(algo, kwargs, env=lambda: Sampler(space, actions))
    model.learn(30)
    obs = sampled(space)
    feed = {"obs.image": obs["image"], "obs.grid": np.float32(obs["grid"])}
    found = exported(cli, model)(
        feed | {"obs.pair.0": obs["pair"][0], "obs.pair.1": obs["pair"][1]}
    )
    np.testing.assert_array_equal(found["action"], model.predict(obs))


def test_a_policy_that_disagrees_is_not_written(cli, monkeypatch):
    SACAgent(3, 1, hidden_sizes=[4], buffer_capacity=9).save("agent")
    monkeypatch.setattr(graph, "_decoded", lambda actions, parts, outputs: [outputs + 0.01])
    outcome = cli("export", "--checkpoint", "agent")
    assert (outcome.status, "differs from predict" in outcome.err) == (1, True)
    assert not Path("policy.onnx").exists()


def test_the_example_plays_without_torch(cli, small):
    model = small("dqn", env_id="CartPole-v1")
    exported(cli, model)
    script = (
        "import runpy, sys; sys.modules.update(torch=None, rl_training=None); sys.argv.pop(0);"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    played = python(
        "-c", script, ROOT / "examples/onnx_policy.py", "policy.onnx", "CartPole-v1", cwd="."
    )
    expected = model.evaluate(num_episodes=1, seed=0)["eval_return_mean"]
    assert played.stdout == f"return={expected}\n", played.stderr


def test_float_pixels_are_scaled_once_for_each_output():
    space = spaces.Box(0, 1, (6, 6, 2), bool)
    agent = C51Agent(space, 2, seed=0, hidden_sizes=[8], buffer_capacity=9, backend="torch")
    policy, obs = graph.PolicyGraph(agent.policy, masked=False), sampled(space, 5)
    found = dict(zip(policy.output_names, policy(torch.from_numpy(obs).float()), strict=True))
    expected = agent.return_distribution(obs)[1]
    np.testing.assert_allclose(found["probabilities"].detach(), expected, atol=1e-7)


@pytest.mark.parametrize(
    "mask", [spaces.MultiBinary(5), spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)])]
)
def test_the_graph_obeys_masks_for_each_entry(small, mask):
    space, actions = spaces.Dict(action_mask=mask), spaces.MultiDiscrete([2, 3])
    policy = graph.PolicyGraph(
        small(env=lambda: Sampler(space, actions)).agent.policy, masked=False
    )
    flags = torch.tensor([[0.0, 1, 1, 0, 0], [1, 0, 0, 0, 1]])
    inputs = flags.split([2, 3], dim=1) if isinstance(mask, spaces.Tuple) else [flags]
    assert policy(*inputs)[0].tolist() == [[1, 0], [0, 2]]
