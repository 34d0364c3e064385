import runpy
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import rl_training
from rl_training.envs import FmuEnv
from rl_training.errors import InputError
from tests.helpers import ROOT, same_run


@pytest.fixture(scope="module")
def fmus(tmp_path_factory):
    build, folder = runpy.run_path(ROOT / "examples/reactor/build.py")["build"], tmp_path_factory
    return {version: build(folder.mktemp("fmu") / "reactor.fmu", version) for version in (2, 3)}


@pytest.fixture(params=[2, 3])
def fmu(fmus, request):
    return fmus[request.param]


def margin(variables):
    return 350 - variables["reactor"]


def test_it_steps_as_the_models_equations_say(fmu):
    env = FmuEnv(
        fmu,
        outputs=["jacket", "steps"],
        reward={"heating": -1e-3, "cooler": 5},
        step_size=20,
        episode_steps=3,
        start_values={"start_temperature": "3.4e2"},
        info={"margin": f"{__name__}:margin", "hot": "too_hot"},
    )
    assert env.action_space["cooler"] == spaces.Discrete(2)
    assert env.action_space["heating"] == spaces.Box(0, 8000, (1,), np.float64)
    assert env.reset()[0].tolist() == [332, 0]
    for step in (1, 2, 3):
        obs, reward, *ends, info = env.step({"heating": [4000], "cooler": 1})
        assert obs == pytest.approx([312.5 + 19.5 * (39 / 40) ** (20 * step), step])
        assert (reward, ends, info["hot"]) == (1, [False, step == 3], 0)
        assert 10 < info["margin"] < 20


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric|render)")
def test_defaults_come_from_the_fmu_and_ranges_are_drawn_by_seed(fmu):
    keys = {"inputs": ["heating"], "start_values": {"start_temperature": [330, 345]}}
    check_env(env := FmuEnv(fmu, reward="product", terminated="too_hot", **keys))
    starts = [env.reset(seed=seed)[0][0] for seed in (0, 1, 0)]
    assert 330 < starts[0] == starts[2] != starts[1] < 345
    assert [env.step([0])[3] for _ in range(200)] == [False] * 199 + [True]
    env.reset()
    assert any(env.step([8000])[2] for _ in range(100))
    assert env.metadata["observation_names"] == ["reactor", "jacket"]


def test_a_run_resumes_bit_for_bit_but_only_once_fmus_are_trusted(small, fmu, monkeypatch):
    kwargs = {"path": fmu, "reward": "product", "episode_steps": 27, "info": ["too_hot"]}
    kwargs["start_values"] = {"feed": [0.8, 1.2]}
    keys = {"env_id": "rl_training.envs.fmu:Fmu-v0", "env_kwargs": kwargs, "num_envs": 2}
    whole, folder = small("sac", **keys).learn(), small("sac", **keys).learn(40).run_dir
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "rl_training.envs.fmu")
        with pytest.raises(InputError, match=r"--import rl_training\.envs\.fmu"):
            rl_training.load(folder).evaluate()
    assert same_run(rl_training.load(folder).learn().run_dir, whole.run_dir)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"outputs": ["reacter"]}, "outputs: reactor.fmu has no variable 'reacter'.*'reactor'"),
        ({"reward": {"yield": 1}}, "reward: reactor.fmu has no variable 'yield'"),
        ({"reward": "no_such_module:f"}, "reward: cannot import"),
        ({"inputs": ["jacket"]}, "inputs.jacket: its causality is output"),
        ({"inputs": {"heating": [0, 9e3]}}, "the FMU allows from 0 to 8000"),
        ({"inputs": {"heating": 5}}, "needs a range"),
        ({"start_values": {"reactor": 300}}, "start_values.reactor cannot be set"),
        ({"start_values": {"feed": "1,5"}}, "needs a finite number"),
        ({"step_size": 0}, "step_size needs"),
    ],
)
def test_mistakes_are_named(fmus, keys, message):
    with pytest.raises(InputError, match=message):
        FmuEnv(fmus[2], **{"reward": "product"} | keys)


def test_a_file_that_cannot_run_here_is_refused(fmu):
    with zipfile.ZipFile(fmu) as archive:
        description = archive.read("modelDescription.xml")
        (library,) = (name for name in archive.namelist() if name.startswith("binaries"))

    def made(text, name):
        with zipfile.ZipFile("other.fmu", "w") as other:
            other.writestr("modelDescription.xml", text)
            other.writestr(name, "no library")
        return FmuEnv("other.fmu", reward="product")

    with pytest.raises(InputError, match="has binaries for win32, but this machine needs"):
        made(description, "binaries/win32/reactor.dll")
    with pytest.raises(InputError, match="not a co-simulation FMU"):
        made(description.replace(b"CoSimulation", b"ModelExchange"), library)
    folder = Path.cwd()
    with pytest.raises(InputError, match="cannot be loaded"):
        made(description, library).reset()
    assert Path.cwd() == folder
    with pytest.raises(InputError, match=r"missing.fmu cannot be read"):
        FmuEnv("missing.fmu", reward="product")
