"""Keep what a release stores, as `tests/fixtures/release-VERSION.zip`.

Run it once for each release, with that release as `rl_training`:

    python -m tests.storage.keep_release

Add to `MODELS` freely, but leave the environments of its entries as they are: old files need them.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import rl_training
from tests.helpers import ROOT, wait_until
from tests.tasks import Sampler

FIXTURES = ROOT / "tests" / "fixtures"

VECTOR, IMAGE, TORQUES = Box(-2, 2, (3,)), Box(0, 255, (5, 5, 3), np.uint8), Box(-3, 5, (2,))
MIXED = Dict(position=VECTOR, room=Discrete(3), action_mask=Box(0, 1, (3,), np.int8))
ATOMS = {"n_atom": 5, "v_min": -1, "v_max": 2}
EXTRAS = {"layer_norm": True, "normalize_obs": True, "prioritized": True}
CRITICS = {"critic": "categorical", "critic_activation": "elu", "embedding_size": 4} | ATOMS
SEQUENCES = {"sequence_length": 3, "burn_in": 2}
SMALL = {"hidden_sizes": [6, 5], "batch_size": 4, "buffer_capacity": 24, "learning_starts": 20}

# name: (algorithm, the arguments of its Sampler, settings, config keys)
MODELS = {
    "dqn": ("dqn", [VECTOR], {"lr_schedule": "linear"}, {"backend": "fused"}),
    "n_step_dqn-dict-masks": ("n_step_dqn", [MIXED, None, "obs"], EXTRAS, {"num_envs": 2}),
    "c51-images": ("c51", [IMAGE], ATOMS, {}),
    "rainbow": ("rainbow", [VECTOR], ATOMS, {}),
    "qr_dqn": ("qr_dqn", [VECTOR], {"n_quantiles": 4, "dueling": True}, {"backend": "torch"}),
    "dqn-lstm": ("dqn", [VECTOR], {"recurrent": "lstm", "double": True} | SEQUENCES, {}),
    "c51-gru": ("c51", [VECTOR, None, True], {"recurrent": "gru"} | SEQUENCES | ATOMS, {}),
    "td3-categorical-embeddings": ("td3", [VECTOR, TORQUES], CRITICS | EXTRAS, {}),
    "ddpg": ("ddpg", [VECTOR, TORQUES], {"n_step": 2}, {}),
    "sac": ("sac", [VECTOR, TORQUES], {}, {}),
    "td3-images": ("td3", [IMAGE, TORQUES], {}, {}),
}
STEP_WISE = "td3-step-wise"

RUN = {"algo": "dqn", "env_id": "CartPole-v1", "total_timesteps": 90, "device": "cpu"}
RUN |= {"threads": 1, "eval_interval": 30, "eval_episodes": 1, "log_interval": 30}
RUN |= {"algo_kwargs": SMALL | {"n_step": 3}}
BASE = {"config": "run.json", "backend": "torch"}
FILES = {
    "run.json": RUN,
    "study.json": {"base": BASE, "algos": ["dqn"], "envs": ["CartPole-v1"], "seeds": [0, 1]},
    "search.json": {"base": BASE, "space": {"algo_kwargs.gamma": {"low": 0.5, "high": 0.9}}}
    | {"trials": 2, "seeds": [0], "check_seeds": [100]},
}
# Imported by the commands. It holds their training at step 45, for long enough to stop them there.
PAUSE = """
import pathlib, platform, time
from gymnasium.envs.classic_control import CartPoleEnv

def step(self, action, step=CartPoleEnv.step):
    self.steps = getattr(self, "steps", 0) + 1
    if self.steps == 45:
        pathlib.Path("paused").touch()
        time.sleep(2)
    return step(self, action)

CartPoleEnv.step, platform.node = step, lambda: "node"
"""


def env_of(name):
    return partial(Sampler, *MODELS[name][1])


def answers(agent, observations):
    """What it says of each batch in turn, so that a recurrent agent uses its memory."""
    said = {}
    for obs in observations:
        now = {} if agent.settings.continuous else {"q_values": agent.q_values(obs)}
        if "n_quantiles" in (active := agent.settings.active()) or "n_atom" in active:
            now["returns"], now["probabilities"] = agent.return_distribution(obs)
        for key, value in (now | {"actions": agent.predict(obs)}).items():
            said.setdefault(key, []).append(value.tolist())
    return said | {"counts": [agent.total_steps, agent.updates, len(agent.replay)]}


def drive(agent, steps):
    for state in np.random.default_rng(agent.total_steps).normal(size=(steps, 3)):
        agent.step(state[0], state)


def _keep_answers(name, agent, env):
    seen = [env.reset(seed=seed)[0] for seed in range(6)]
    batches = [
        {key: np.array([obs[key] for obs in rows]).tolist() for key in rows[0]}
        if isinstance(rows[0], dict)
        else np.array(rows).tolist()
        for rows in (seen[:2], seen[2:4], seen[4:])
    ]
    kept = {"observations": batches, "answers": answers(agent, batches)}
    Path(f"checkpoints/{name}.json").write_text(json.dumps(kept))


def _keep_checkpoints():
    for name, (algo, _, settings, keys) in MODELS.items():
        keys = keys | {"device": "cpu", "threads": 1, "eval_interval": 0, "output_dir": "scratch"}
        model = rl_training.ManagedAlgorithm(
            algo=algo, env=env_of(name), algo_kwargs=SMALL | settings, **keys
        )
        model.learn(40)
        model.save(f"checkpoints/{name}.safetensors")
        _keep_answers(name, model.agent, env_of(name)())
    agent = rl_training.TD3Agent(3, 2, action_low=-3, action_high=5, seed=0, device="cpu", **SMALL)
    agent.start(np.zeros(3))
    drive(agent, 40)
    agent.save(f"checkpoints/{STEP_WISE}.safetensors")
    _keep_answers(STEP_WISE, agent, Sampler(VECTOR))


def _stop_midway(*arguments):
    command = [sys.executable, "-m", "rl_training", *arguments, "--import", "pause"]
    with subprocess.Popen(command) as process:
        wait_until(Path("paused").exists)
        process.terminate()
    Path("paused").unlink()


def pack(name, mode, paths):
    """No file may name a folder of the machine that made it."""
    with zipfile.ZipFile(name, mode, zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(filter(Path.is_file, paths)):
            for place in (Path.cwd(), ROOT, sys.prefix, Path(rl_training.__file__).parent):
                assert str(place).encode() not in path.read_bytes(), f"{path} names {place}"
            archive.write(path)


def main():
    stem = FIXTURES / f"release-{rl_training.__version__}"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        _keep_checkpoints()
        Path("pause.py").write_text(PAUSE)
        for name, values in FILES.items():
            Path(name).write_text(json.dumps(values))
        _stop_midway("train", "--config", "run.json", "--run-dir", "runs/run")
        _stop_midway("study", "--config", "study.json", "--workers", "1")
        _stop_midway("tune", "--config", "search.json", "--workers", "1")
        paths = [*map(Path, FILES), *Path("checkpoints").iterdir(), *Path("runs").rglob("*")]
        pack(f"{stem}.zip", "x", paths)


if __name__ == "__main__":
    main()
