import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rl_training.envs import register_wrapper
from rl_training.errors import InputError
from rl_training.run.folder import RunFolder
from tests.tasks import MIXED, Costly, Drift, Sampler


def test_a_trace_has_the_steps_that_evaluate_scores(small):
    measures = {"cost": "sum", "action_travel": "sum"}
    model = small("sac", {"history": 2}, env=lambda: Costly(MIXED), info_keys=measures)
    trace, scores = model.trace(3, seed=5), model.evaluate(num_episodes=3, seed=5)
    assert list(trace) == [
        *("episode", "step", "cost", "action_travel", "obs", "gear", "pumps[0]", "pumps[1]"),
        *("valves[0]", "valves[1]", "reward", "terminated", "truncated"),
    ]
    assert {column.shape for column in trace.values()} == {(21,)}
    assert trace["step"].tolist() == [*range(7)] * 3
    assert trace["episode"][trace["truncated"]].tolist() == [0, 1, 2]
    for name, metric in [("reward", "return_mean"), *zip(measures, measures, strict=True)]:
        assert trace[name].sum() / 3 == pytest.approx(scores[f"eval_{metric}"], rel=1e-4)


def test_it_is_of_the_bare_environment_and_a_controller_meets_the_same_episode(small):
    class Named(Drift):
        metadata = {"observation_names": ["x", "step", "u"], "action_names": ["u"]}  # noqa: RUF012

    wrappers = ["NormalizeObservation", {"FrameStackObservation": {"stack_size": 2}}]
    model = small(env=Named, wrappers=wrappers)
    model.learn(40)
    own, rule = model.trace(seed=1), model.trace(seed=1, policy=lambda obs: int(obs[0] > 0))
    assert own["x"][0] == rule["x"][0] == Drift().reset(seed=1)[0][0]
    assert len({*own["obs.step"]}) == len(own["step"])
    assert rule["action.u"].tolist() == (rule["x"] > 0).tolist()
    readings = np.transpose([own[name] for name in ("x", "obs.step", "u")])
    assert [model.predict(obs) for obs in readings] == own["action.u"].tolist()


def test_an_image_is_one_column_and_an_endless_episode_is_cut(small):
    pixels = spaces.Box(0, 255, (12, 12, 2), np.uint8)
    assert small(env=lambda: Sampler(pixels)).trace()["obs"].shape[1:] == pixels.shape
    with pytest.warns(UserWarning, match="capped"):
        assert len(small(env=lambda: Costly(length=None), eval_max_steps=30).trace()["step"]) == 30


def test_a_run_keeps_an_episode_of_its_best_checkpoint_and_of_each_baseline(small):
    model = small(env=Costly)
    model.add_baseline("off", lambda obs: 0)
    folder = RunFolder(model.learn().run_dir)
    best = type(model).load(folder.path, env=Costly).trace()
    assert folder.read_episode()["commands"] == {"action": best["action"].tolist()}
    off = folder.read_baseline_episodes()["off"]
    assert off["commands"] == {"action": [0] * 7}
    assert off["readings"] == folder.read_episode()["readings"]


def test_a_bare_environment_that_the_agent_could_not_use_stops_no_run(small):
    class Wordy(Costly):
        observation_space = spaces.Dict(note=spaces.Text(3), x=Costly.observation_space)

        def reset(self, **arguments):
            return {"note": "hi", "x": super().reset(**arguments)[0]}, {}

        def step(self, action):
            obs, *rest = super().step(action)
            return {"note": "hi", "x": obs}, *rest

    class Few(gymnasium.ActionWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.action_space = spaces.Discrete(2)

        def action(self, action):
            return np.float32([action])

    wrappers = [{"FilterObservation": {"filter_keys": ["x"]}}]
    folder = RunFolder(small(env=Wordy, wrappers=wrappers).learn(40).run_dir)
    assert list(folder.read_episode()["readings"]) == ["x"]
    register_wrapper("Few", Few)
    model = small(env=lambda: Costly(spaces.Box(-np.inf, np.inf, (1,))), wrappers=["Few"])
    assert RunFolder(model.learn(40).run_dir).read_episode() is None


def test_names_that_do_not_fit_are_left_out_and_a_vector_environment_is_refused(small):
    class Misnamed(Drift):
        metadata = {"observation_names": ["x", "y"]}  # noqa: RUF012

    assert "obs[2]" in small(env=Misnamed).trace()
    with pytest.raises(InputError, match="single environment"):
        small(env=lambda: gymnasium.vector.SyncVectorEnv([Drift] * 2)).trace()
