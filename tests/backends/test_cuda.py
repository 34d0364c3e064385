"""Every built-in algorithm on a CUDA device, and the user's own code there."""

import concurrent.futures
import contextlib
import functools
import importlib
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rl_training
from rl_training import DQNAgent
from rl_training.algorithms import DQNLearner, DQNSettings, dqn_loss
from rl_training.errors import TrainingError, TrainingWarning
from rl_training.experiment.registry import AlgorithmSpec, get_algorithm_spec, register_algorithm
from rl_training.networks import encoders, register_encoder
from rl_training.storage.file import read_checkpoint
from rl_training.storage.tree import read
from tests.helpers import ALGORITHMS, ROOT, is_continuous, metric_lines
from tests.tasks import Sampler

NEEDS_CUDA = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
pytestmark = NEEDS_CUDA

# All that changes from one update to the next.
CHANGING = {"lr_schedule": "linear", "prioritized": True, "weight_averaging": 5}
CHANGING |= {"weight_decay": 0.1, "normalize_obs": True, "normalize_reward": True}
PIXELS = spaces.Box(0, 255, (40, 40, 3), np.uint8)
# The algorithm, its settings, and the arguments of a `Sampler` if that is its environment.
CASES = [
    *[(algo, {}, None) for algo in ALGORITHMS],
    *[(algo, CHANGING, None) for algo in ALGORITHMS if algo != "td7"],
    ("td7", CHANGING | {"policy_checkpoints": False}, None),
    ("td3", {"policy_delay": 3, "gradient_steps": 2, "max_grad_norm": 0.05}, None),
    ("td3", {"embedding_size": 5, "layer_norm": True}, None),
    ("sac", {"policy_delay": 2, "critic": "categorical", "n_atom": 9}, None),
    ("sac", {"recurrent": "gru", "sequence_length": 4, "burn_in": 2}, None),
    ("dqn", {"recurrent": "lstm", "sequence_length": 4, "burn_in": 2, "prioritized": True}, None),
    ("dqn", {"munchausen": True, "conservative": 0.5, "residual": True}, None),
    ("dqn", {"double": True, "noisy": True}, {"observation_space": spaces.Box(0, 1, (3,))}),
    ("dqn", {"dueling": True}, {"observation_space": spaces.Discrete(5), "masked": True}),
    ("dqn", {}, {"observation_space": PIXELS}),
    ("sac", {}, {"observation_space": spaces.Dict(a=PIXELS, b=spaces.Box(0, 1, (2,)))}),
]
OBS = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)


def model_of(small, case, **fields):
    algo, kwargs, env = case
    if env:
        actions = {"action_space": spaces.Box(-1, 1, (2,))} if is_continuous(algo) else {}
        fields["env"] = lambda: Sampler(**env, **actions)
    # With the default epsilon, Adam makes a whole step out of a gradient's rounding error.
    return small(algo, kwargs | {"adam_eps": 1e-3}, **fields), fields.get("env")


def learned(path):
    """A checkpoint's networks, optimizers, variables and losses."""
    arrays = read_checkpoint(path).arrays
    found = {x.name: read(x, x.shape, x.dtype) for x in arrays if "/learner/" in x.name}
    assert found
    return found


def assert_learned_alike(path, expected, tolerance):
    found = learned(path)
    for name, array in learned(expected).items():
        np.testing.assert_allclose(found[name], array, tolerance, tolerance / 10, err_msg=name)


def resuming_on(device):
    if device == "cpu":
        return contextlib.nullcontext()
    return pytest.warns(TrainingWarning, match="no fixed order")


def updated(small, device, backend="auto", updates=12):
    agent = small(device=device, backend=backend, eval_interval=0)
    agent.learn(24)
    agent.agent.update(updates)
    return agent.agent


def weights(agent):
    return agent.executor.learner.q.params.cpu().numpy().tobytes()


def placement(model):
    return model.agent.executor.placement


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_it_trains_evaluates_resumes_and_moves_to_a_cpu(small, algo, backend):
    model = small(algo, device="cuda", backend=backend)
    halfway = model.learn(60)
    before = learned(halfway.checkpoint_path)

    with resuming_on("cuda"):
        result = (resumed := rl_training.load(halfway.run_dir)).learn()
    assert (placement(resumed).device, resumed.total_steps) == ("cuda", 120)
    after = learned(result.checkpoint_path)
    assert all(np.isfinite(after[name]).all() for name in after if "/networks/" in name)
    assert any((after[name] != before[name]).any() for name in after if "/online/" in name)
    evaluated = {step for step, line in metric_lines(result.run_dir) if "eval_return_mean" in line}
    assert evaluated >= {40, 80, 120}

    on_cpu = rl_training.load(result.run_dir, device="cpu")
    assert placement(on_cpu).device == "cpu"
    outputs = "predict" if is_continuous(algo) else "q_values"
    for obs in (OBS, *OBS[:3]):
        ours, theirs = (getattr(one.agent, outputs)(obs) for one in (resumed, on_cpu))
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    with pytest.warns(UserWarning, match="device cuda is now cpu"):
        on_cpu.learn(140)
    assert on_cpu.agent.updates == resumed.agent.updates + 10


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]} {' '.join(case[1])}")
def test_updates_agree_with_a_cpu(small, case, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    fields = {"total_timesteps": 40, "eval_interval": 0}
    on_cpu, _ = model_of(small, case, device="cpu", backend="torch", **fields)
    on_cuda, _ = model_of(small, case, device="cuda", **fields)
    assert_learned_alike(on_cuda.learn().checkpoint_path, on_cpu.learn().checkpoint_path, 1e-3)
    assert on_cuda.agent.updates >= 10


def test_a_checkpoint_from_a_cpu_goes_on(small):
    folder = small("td3").learn(60).run_dir
    with resuming_on("cuda"):
        (model := rl_training.load(folder, device="cuda")).learn()
    assert placement(model).device == "cuda"
    assert model.agent.updates > 40


def test_a_users_learner_or_loss_runs_its_python_in_every_update(small):
    calls = []

    class Counting(DQNLearner):
        def learn(self, batch):
            calls.append(self.updates)
            return super().learn(batch)

    @functools.wraps(dqn_loss)
    def loss(*arguments):
        calls.append(None)
        return dqn_loss(*arguments)

    register_algorithm(AlgorithmSpec("own_learner", DQNSettings, Counting))
    register_algorithm(get_algorithm_spec("dqn").derive("own_loss", loss_fn=loss))
    for name in ("own_learner", "own_loss"):
        calls.clear()
        (model := small(name, device="cuda")).learn()
        assert len(calls) == model.agent.updates > 40


def test_a_users_recurrent_layer_stays_in_the_buffer_that_learns(small, monkeypatch):
    class Scanning(nn.Module):
        def __init__(self, shape):
            super().__init__()
            self.cell = nn.GRU(1, 4)

        def forward(self, x):
            self.cell.train().flatten_parameters()
            return self.cell(x.T[..., None].contiguous())[0][-1]

    monkeypatch.setattr(encoders, "_REGISTERED", {})
    register_encoder("scanning", Scanning)
    model = small("dqn", {"encoder": "scanning"}, device="cuda")
    cell = model.agent.executor.learner.q.online.encoder.parts[0].cell
    before = cell.weight_hh_l0.detach().clone()
    model.learn()
    assert not torch.equal(cell.weight_hh_l0, before)


@pytest.mark.parametrize("example", ["munchausen_dqn", "discrete_sac", "tqc", "crossq"])
def test_an_example_trains(example, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.delitem(sys.modules, example, raising=False)
    importlib.import_module(example)
    model = rl_training.ManagedAlgorithm(
        algo=example,
        env_id="Drift-v0",
        env_kwargs={"continuous": is_continuous(example)},
        device="cuda",
        total_timesteps=70,
        algo_kwargs={"hidden_sizes": [9, 7], "batch_size": 8, "learning_starts": 20},
    )
    assert all(np.isfinite(x).all() for x in learned(model.learn().checkpoint_path).values())
    assert model.agent.updates > 40
    del sys.modules[example]


def test_a_hook_that_is_added_between_updates_runs(small):
    agent, calls = updated(small, "cuda"), []
    agent.networks["q"].register_forward_hook(lambda *_: calls.append(None))
    agent.update(5)
    assert len(calls) == 5


def test_another_stream_changes_nothing(small):
    agent = updated(small, "cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        agent.update(4)
    agent.update(4)
    assert weights(agent) == weights(updated(small, "cuda", "torch", updates=20))


def test_agents_in_threads_learn_side_by_side():
    def train(seed, backend="auto"):
        agent = DQNAgent(3, 2, batch_size=8, seed=seed, device="cuda", backend=backend)
        agent.add_transitions(OBS, [0, 1] * 8, OBS[:, 0], OBS, [True] * 16, [False] * 16)
        for obs in OBS:
            agent.update(5), agent.predict(obs)
        return weights(agent)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        found = list(threads.map(train, range(12)))
    assert found == [train(seed, "torch") for seed in range(12)]


def test_divergence_is_found(small):
    agent = updated(small, "cuda")
    agent.executor.learner.q.target_params.fill_(torch.inf)
    with pytest.raises(TrainingError, match="diverged"):
        agent.update(2)


def test_torchs_generators_are_left_as_they_were(small):
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    small("sac", device="cuda").learn()
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))
