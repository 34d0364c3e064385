"""DeepMind Control as published learners play it, in a fixed split.

    rl-training study --config benchmarks/studies/auto_control.yaml

Each decision lasts two steps, so an episode has 500. Tune on `DEVELOPMENT` alone. Run `HELD_OUT`
only with a finished recipe, at most three times in all, and report every such run.
"""

from typing import Any

import gymnasium

# The best mean return of SimbaV2, BRO, MR.Q and TD-MPC2 after 100,000 decisions.
DEVELOPMENT = {
    "acrobot-swingup": 296,
    "finger-turn_hard": 847,
    "hopper-hop": 261,
    "walker-run": 780,
    "cheetah-run": 842,
}
HELD_OUT = {
    "quadruped-run": 867,
    "fish-swim": 673,
    "cartpole-swingup_sparse": 839,
    "humanoid-walk": 275,
}


class Decisions(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        first = float(self.env.step(action)[1])  # these tasks end only after 1,000 steps
        obs, second, *rest = self.env.step(action)
        return obs, first + float(second), *rest


def _decisions(task: str) -> gymnasium.Env:
    return Decisions(gymnasium.make(f"shimmy:dm_control/{task}-v0", disable_env_checker=True))


for _task in DEVELOPMENT | HELD_OUT:
    gymnasium.register(f"{_task}-v0", _decisions, max_episode_steps=500, kwargs={"task": _task})
