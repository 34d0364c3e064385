import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from rl_training import TD3Agent
from rl_training.compiler.targets.c import functions
from rl_training.spaces.mixed_actions import ActionParts
from rl_training.spaces.nesting import parts_of
from tests.export.c_programs import CORTEX_M4, STRICT, TOOLCHAINS, built, run
from tests.helpers import is_continuous
from tests.tasks import MIXED, Sampler

VECTOR = spaces.Box(-5, 20, (3,))
BOX = spaces.Box(np.float32([2, -300]), np.float32([10, -100]))
NESTED = spaces.Dict(level=spaces.Box(0, 9, (2,)), mode=spaces.Discrete(3, start=2))
PIXELS = spaces.Box(0, 255, (12, 12, 2), np.uint8)
STACK = [{"FrameStackObservation": {"stack_size": 2}}, "NormalizeObservation"]
CASES = {
    "lstm": ("td3", VECTOR, BOX, {"recurrent": "lstm"}, {}),
    "gru": ("c51", VECTOR, spaces.Discrete(3), {"recurrent": "gru", "action_repeat": 2}, {}),
    "pixels": ("dqn", PIXELS, spaces.Discrete(3), {}, {}),
    "mixed": ("sac", NESTED, MIXED, {"history": 4}, {"max_action_change": 3}),
    "combined": ("dqn", NESTED, spaces.MultiBinary(3), {"history": 2}, {}),
    "wrappers": ("ddpg", VECTOR, BOX, {"weight_averaging": 9}, {"wrappers": STACK}),
}


@pytest.fixture(params=TOOLCHAINS)
def toolchain(request):
    return request.param


def exported(cli, model, *flags):
    outcome = cli("export", "--checkpoint", model.save("model"), "--output", "policy.c", *flags)
    assert outcome.status == 0, outcome.err
    return outcome.values


def flat(observations):
    return np.array([np.hstack([*map(np.ravel, parts_of(obs).values())]) for obs in observations])


def require_agreement(model, toolchain, observations, actions):
    """Over two episodes, within 1e-4 of each range."""
    observations.seed(0)
    given, parts = [observations.sample() for _ in range(60)], ActionParts.of(actions)
    expected = [model.predict(obs, episode_start=at in (0, 30)) for at, obs in enumerate(given)]
    status, found = built(toolchain)(flat(given), starts=(0, 30))
    ranges = [getattr(x.kind, "half_range", np.zeros(x.shape)).ravel() * 2 for x in parts]
    assert not status.any()
    assert (np.abs(found - parts.flatten(expected, 60, "")) <= 1e-4 * np.hstack(ranges)).all()
    return found


def test_every_algorithm_gives_predicts_commands_in_c(cli, small, algo, toolchain):
    actions = BOX if is_continuous(algo) else spaces.Discrete(3, start=-1)
    model = small(algo, {"normalize_obs": True}, env=lambda: Sampler(VECTOR, actions))
    model.learn(60)
    assert float(exported(cli, model)["largest_difference"]) < 1e-4
    require_agreement(model, toolchain, VECTOR, actions)
    assert "critic" not in Path("policy.c").read_text()


@pytest.mark.parametrize("case", CASES)
def test_the_whole_policy_is_in_c(cli, small, case, toolchain):
    algo, observations, actions, keys, fields = CASES[case]
    model = small(algo, keys, env=lambda: Sampler(observations, actions), **fields)
    model.learn(60)
    exported(cli, model)
    found = require_agreement(model, toolchain, observations, actions)
    if "max_action_change" in fields:
        assert 0 < np.abs(np.diff(found[:30, -2:], axis=0)).max() <= 3


def test_a_bad_reading_leaves_the_action_and_the_state(cli, small):
    model = small("td3", {"history": 4}, env=lambda: Sampler(NESTED, BOX))
    exported(cli, model)
    good = np.array([[1, 2, 2], [3, 1, 4], [5, 0, 3.0]])
    bad = [[np.nan, 1, 2], [1, np.inf, 2], [1, 1, 5], [1, 1, 2.5], [1, 1, np.nan]]
    act = built("gcc")
    status, found = act(np.vstack([good[:2], bad, good[2:]]))
    assert status.tolist() == [0, 0, 1, 1, 1, 1, 1, 0]
    np.testing.assert_array_equal(found, act(good)[1][[0, 1, 1, 1, 1, 1, 1, 2]])


def test_masks_are_obeyed(cli, small):
    model = small("dqn", env=lambda: Sampler(VECTOR, masked="info"))
    model.learn(30)
    exported(cli, model)
    status, found = built("gcc")(np.hstack([np.ones((4, 3)), np.eye(4, 3)]))
    assert (status.tolist(), found[:3, 0].tolist()) == ([0, 0, 0, 1], [0, 1, 2])


def test_names_stay_text(cli, small):
    class Named(Sampler):
        metadata = {  # noqa: RUF012
            "observation_names": ["*/ #error x\n/*", "size", "T in °C??/"],
            "action_names": ["a b", "a-b\\"],
        }

    exported(cli, small("td3", env=lambda: Named(VECTOR, BOX)), "--prefix", "boiler")
    header = Path("policy.h").read_text(encoding="utf-8")
    assert re.findall(r"BOILER_(\w+) = \d", header) == [
        *("OBS_ERROR_X", "OBS_SIZE_2", "OBS_T_IN_C", "ACTION_A_B", "ACTION_A_B_2")
    ]
    assert "T in °C" in header
    run("gcc", *STRICT, "-c", "policy.c")
    assert "boiler_act" in run("nm", "policy.o")


def test_a_small_policy_fits_a_small_cortex_m4(cli):
    if not shutil.which(CORTEX_M4[0]):
        pytest.skip(f"{CORTEX_M4[0]} is not installed")
    TD3Agent(17, 6, hidden_sizes=[64, 64], layer_norm=True, normalize_obs=True).save("agent")
    printed = cli("export", "--checkpoint", "agent", "--output", "policy.c").values
    run(*CORTEX_M4, *STRICT, "-fstack-usage", "-c", "policy.c")
    flash, *static = map(int, run("arm-none-eabi-size", "policy.o").splitlines()[1].split()[:3])
    stack = sum(int(line.split()[1]) for line in Path("policy.su").read_text().splitlines())
    assert (flash < 40_000, stack < 2_000, static) == (True, True, [0, 0])
    assert int(printed["flash_bytes"]) == pytest.approx(flash, rel=0.1)
    assert int(printed["ram_bytes"]) == pytest.approx(stack, rel=0.2)
    assert int(printed["operations"]) == pytest.approx(17 * 64 + 64 * 64 + 64 * 6, rel=0.4)


def test_code_that_differs_from_predict_is_not_written(cli, small, monkeypatch):
    monkeypatch.setitem(functions._LIBM, "tanh", "atan")
    model = small("td3")
    model.learn()
    outcome = cli("export", "--checkpoint", model.save("model"), "--output", "policy.c")
    assert "differs from predict" in outcome.err
    assert not list(Path().glob("policy.*"))


def test_without_a_compiler_it_says_that_nothing_was_checked(cli, small, monkeypatch):
    monkeypatch.setenv("PATH", "")
    outcome = cli("export", "--checkpoint", small("td3").save("model"), "--output", "policy.c")
    assert "No C compiler" in outcome.err
    assert "largest_difference" not in outcome.values


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output", "p.c", "--prefix", "a;b"], "must be a name in C"),
        (["--output", 'a"b.c'], "#include"),
        (["--prefix", "heater"], "--prefix is for C"),
    ],
)
def test_bad_names_are_refused(cli, small, flags, message):
    assert message in cli("export", "--checkpoint", small().save("model"), *flags).err
