"""Every pair of switches trains, and resumes bit for bit."""

import itertools
import random

import pytest
from gymnasium import spaces

import rl_training
from tests.helpers import metric_lines, stored_arrays
from tests.run.test_resume import At
from tests.tasks import Sampler

MIXED = spaces.Dict(
    image=spaces.Box(0, 255, (6, 6, 2), "uint8"),
    speed=spaces.Box(-1, 1, (2,)),
    action_mask=spaces.MultiBinary(3),
)
TASKS = {
    "vector": {"env_id": "CartPole-v1"},
    "masked": {"env": lambda: Sampler(spaces.Discrete(5), masked="info")},
    "dict": {"env": lambda: Sampler(MIXED, masked="obs")},
    "minatar": {"env_id": "MinAtar/Breakout-v1"},
    "atari": {"env_id": "ALE/Breakout-v5", "atari": {"screen_size": 36, "frame_skip": 8}},
}
SWITCHES = {
    "task": list(TASKS),
    "algo": ["dqn", "c51", "qr_dqn"],
    "layer_norm": [False, True],
    "lr_schedule": ["constant", "linear"],
    "num_envs": [1, 2],
    "backend": ["auto", "torch"],
    "n_step": [1, 3],
    "double": [False, True],
    "dueling": [False, True],
    "noisy": [False, True],
    "prioritized": [False, True],
    "recurrent": [None, "lstm", "gru"],
    "exploration": ["linear", "exponential", "multinomial"],
}


def pairs_in(case):
    return set(itertools.combinations(case.items(), 2))


def covering_cases():
    """Greedily, the random case that adds the most pairs, until no pair is left."""
    rng, cases = random.Random(0), []
    missing = {
        ((first, a), (second, b))
        for first, second in itertools.combinations(SWITCHES, 2)
        for a, b in itertools.product(SWITCHES[first], SWITCHES[second])
    }
    while missing:
        tries = [
            {name: rng.choice(values) for name, values in SWITCHES.items()} for _ in range(200)
        ]
        cases.append(max(tries, key=lambda case: len(pairs_in(case) & missing)))
        missing -= pairs_in(cases[-1])
    return cases


@pytest.mark.filterwarnings("ignore:A discounted return")
@pytest.mark.parametrize(
    "case", covering_cases(), ids=lambda case: "-".join(map(str, case.values()))
)
def test_switches_combine_and_resume(case):
    settings = {**case, "hidden_sizes": [8], "batch_size": 4, "learning_starts": 30}
    settings |= {"buffer_capacity": 70, "train_frequency": 4, "target_update_interval": 25}
    task, exploration = TASKS[settings.pop("task")], settings.pop("exploration")
    fields = {name: settings.pop(name) for name in ("algo", "num_envs", "backend")}
    fields |= {"total_timesteps": 200, "log_interval": 1, "eval_interval": 0, "device": "cpu"}
    settings["exploration" if exploration == "multinomial" else "epsilon_schedule"] = exploration
    if settings["recurrent"]:
        settings |= {"sequence_length": 4, "burn_in": 2}
    whole, parted = (
        rl_training.ManagedAlgorithm(**task, **fields, algo_kwargs=settings) for _ in "ab"
    )
    expected = whole.learn()
    for step in (47, 133):
        parted = rl_training.load(parted.learn(callbacks=[At(step)]).run_dir, env=task.get("env"))
    result = parted.learn()
    assert stored_arrays(result.checkpoint_path) == stored_arrays(expected.checkpoint_path)
    assert metric_lines(result.run_dir) == metric_lines(expected.run_dir)
    if case["task"] == "atari":  # lives have been lost without the game ending
        assert whole.agent.replay.fields.terminated.sum() > expected.metrics["episodes"]
