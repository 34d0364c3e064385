"""Keep runs that rely on the defaults of format 2, as `tests/fixtures/format-2-defaults.zip`.

Run it with a release that writes that format as `rl_training`:

    python -m tests.storage.keep_defaults

Each run is stopped at step 40. Beside it are its answers then, and its metrics at the end.
"""

import json
import os
import tempfile
import warnings
import zipfile
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rl_training
from tests.helpers import ROOT, metric_lines
from tests.tasks import Drift, Sampler, Sloppy

ARCHIVE = ROOT / "tests" / "fixtures" / "format-2-defaults.zip"
SMALL = {"hidden_sizes": [6], "batch_size": 4, "buffer_capacity": 90, "learning_starts": 20}
RUN = {"total_timesteps": 80, "eval_interval": 40, "log_interval": 40, "eval_episodes": 2}
RUN |= {"threads": 1, "device": "cpu", "backend": "torch"}


class Undeclared(gym.vector.VectorEnv):
    def __init__(self):
        self._copies = gym.vector.SyncVectorEnv([Drift] * 2)
        self.num_envs, self.metadata = 2, {}
        self.reset, self.step = self._copies.reset, self._copies.step
        self.single_observation_space = self._copies.single_observation_space
        self.single_action_space = self._copies.single_action_space


class Masked(Sampler):
    def __init__(self):
        super().__init__(spaces.Dict(obs=spaces.Box(-1, 1, (3,)), mask=spaces.MultiBinary(3)))

    def _observe(self):
        obs, self.mask = self.observation_space.sample(), np.int8([0, 1, self.steps % 2])
        return obs | {"mask": self.mask}, {}


def negated():
    return gym.wrappers.TransformReward(Drift(), np.negative)


STACK = [{"FrameStackObservation": {"stack_size": 2}}, "NormalizeObservation"]
# name: (algorithm, environment, settings, config keys)
RUNS = {
    "support": ("c51", Drift, SMALL, {}),
    "units": ("sac", partial(Sloppy, True), SMALL, {}),
    "td7": ("td7", partial(Drift, True), SMALL | {"embedding_size": 4}, {}),
    "auto": ("auto", Drift, SMALL, {}),
    "wrappers": ("dqn", Drift, SMALL, {"wrappers": STACK}),
    "rewards": ("dqn", negated, SMALL, {}),
    "mask": ("dqn", Masked, SMALL, {}),
    "autoreset": ("dqn", Undeclared, SMALL, {}),
}


def observation(name):
    if name == "mask":
        return {"obs": [0.1, -0.4, 0.3], "mask": [0, 1, 0]}
    return [[0.1, -0.4, 0.3]] * 2 if name == "wrappers" else [0.1, -0.4, 0.3]


def answer(model, name):
    ask = model.predict if model.agent.settings.continuous else model.q_values
    return ask(observation(name)).tolist()


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(ARCHIVE, "x", 8) as archive:
        os.chdir(folder)
        for name, (algo, env, settings, keys) in RUNS.items():
            model = rl_training.ManagedAlgorithm(
                algo=algo, env=env, algo_kwargs=settings, **RUN, **keys
            )
            model.learn(40)
            archive.write(model.save(f"{name}.safetensors"))
            kept = {"answer": answer(model, name), "last": metric_lines(model.learn().run_dir)[-1]}
            archive.writestr(f"{name}.json", json.dumps(kept))


if __name__ == "__main__":
    main()
