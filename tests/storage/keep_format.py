"""Keep a checkpoint and run folders of the present format, as `tests/fixtures/format-VERSION*`.

    python -m tests.storage.keep_format

Run it when a format that no release has written changes. Those of released formats never change.
"""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import rl_training
from rl_training.storage.file import VERSION
from tests.processes import python
from tests.storage.keep_release import FIXTURES, pack

CONFIGS = {
    "run.yaml": """\
algo: dqn
env_id: CartPole-v1
total_timesteps: 60
device: cpu
backend: torch
threads: 1
eval_interval: 30
eval_episodes: 1
log_interval: 30
algo_kwargs: {hidden_sizes: [4], batch_size: 4, buffer_capacity: 32, learning_starts: 20}
""",
    "study.yaml": "algos: [dqn]\nenvs: [CartPole-v1]\nseeds: [0]\nbase: {config: run.yaml}\n",
    "search.yaml": """\
base: {config: run.yaml}
space:
  algo_kwargs.learning_rate: {low: 1e-4, high: 1e-2, log: true}
trials: 2
seeds: [0]
check_seeds: [100]
""",
}
COMMANDS = [
    "train --config run.yaml --run-dir runs/run",
    "study --config study.yaml --workers 1",
    "tune --config search.yaml --workers 1",
]
SETTINGS = {"hidden_sizes": [4], "batch_size": 4, "buffer_capacity": 16, "learning_starts": 10}


def _keep_checkpoint(stem):
    model = rl_training.TD3(
        env_id="Pendulum-v1",
        env_kwargs={"max_episode_steps": 9},
        wrappers=["NormalizeObservation", {"RescaleAction": {"min_action": -1, "max_action": 1}}],
        algo_kwargs=SETTINGS | {"n_step": 2},
        total_timesteps=25,
        num_envs=2,
        eval_episodes=1,
        device="cpu",
    )
    model.learn()
    model.save(f"{stem}.safetensors")
    obs = np.float32([[1, 0, 0], [0, 1, -2], [-1, 0, 4]])
    header = "An observation of Pendulum-v1, then the action that the saved policy takes."
    np.savetxt(f"{stem}.txt", np.hstack([obs, model.predict(obs)]), "%.8g", header=header)
    shutil.rmtree("runs")


def main():
    stem = FIXTURES / f"format-{VERSION}"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        _keep_checkpoint(stem)
        for name, text in CONFIGS.items():
            Path(name).write_text(text)
        Path("nameless.py").write_text("import platform\nplatform.node = lambda: 'node'\n")
        for command in COMMANDS:
            python("-m", "rl_training", *command.split(), "--import=nameless", cwd=".", check=True)
        pack(f"{stem}-folders.zip", "w", [*map(Path, CONFIGS), *Path("runs").rglob("*")])


if __name__ == "__main__":
    main()
