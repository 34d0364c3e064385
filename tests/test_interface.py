"""The names and signatures that a released manual shows. No other name is held."""

import inspect
import pkgutil

import pytest

from rl_training.algorithms import Learner

MANAGED = "Auto DQN NStepDQN C51 Rainbow QRDQN IQN TD3 DDPG SAC TD7 TD3BC IQL ManagedAlgorithm"
OPTIONS = "seed=None, device=None, backend='auto', threads=None, autoreset='next_step'"
BOUNDS = "action_low=None, action_high=None"
HOOKS = "on_start on_step on_episode_end on_log on_eval on_end"
LOAD = "path, *, env=None, eval_env=None, device=None, backend=None"
EPISODES = "*, num_episodes=None, seed=None, policy=None"

# module: {names: their parameters}
SHOWN = {
    "": {
        MANAGED: "config=None, *, env=None, eval_env=None",
        "DQNAgent C51Agent QRDQNAgent IQNAgent": f"state_shape, num_actions, *, {OPTIONS}",
        "DDPGAgent SACAgent TD7Agent TD3BCAgent IQLAgent": (
            f"state_dim, action_dim, *, {BOUNDS}, {OPTIONS}"
        ),
        "TD3Agent": "state_dim, action_dim, policy_net_architecture=(256,256), "
        "q_net_architecture=(256,256), actor_lr=1e-4, critic_lr=1e-3, discount=0.99, tau=0.005, "
        "update_frequency=1, buffer_size=1_000_000, mini_batch_size=256, update_start_size=256, "
        f"{BOUNDS}, noise_std=0.1, policy_delay=2, target_noise_std=0.2, target_noise_clip=0.5, "
        "device=None, *, seed=None, backend='auto', threads=None, autoreset='next_step'",
        "TrainConfig": "",
        "TrainResult": "run_dir, checkpoint_path, best_checkpoint_path, metrics",
        "load": LOAD,
    },
    ":Callback": {HOOKS: "self, model, metrics"},
    ":DQN": {
        "learn": "self, total_timesteps=None, *, callbacks=None, progress=None",
        "evaluate": f"self, {EPISODES}",
        "predict": "self, obs, *, deterministic=True, action_mask=None, episode_start=False",
        "q_values return_distribution": "self, obs",
        "save": "self, path",
        "load": LOAD,
        "add_baseline": "self, name, policy",
        "save_dataset": f"self, path, {EPISODES}",
        "log stop close": "",
    },
    ":DQNAgent": {
        "start": "self, state, deterministic=False, *, action_mask=None",
        "step": "self, reward, state, done=False, deterministic=False, *, applied_action=None, "
        "action_mask=None",
        "end": "self, reward, *, applied_action=None",
        "truncate": "self, reward, state, *, applied_action=None, action_mask=None",
        "start_batch": "self, states, *, mask=None, action_mask=None",
        "step_batch": "self, rewards, next_states, dones, *, truncated=None, final_states=None, "
        "applied_actions=None, action_mask=None",
        "end_batch": "self, rewards, *, applied_actions=None",
        "truncate_batch": "self, rewards, states, *, applied_actions=None, action_mask=None",
        "add_transitions": "self, obs, actions, rewards, next_obs, terminated, truncated",
        "update": "self, n=1",
        "predict": "self, state, *, action_mask=None, episode_start=False",
        "q_values return_distribution": "self, state",
        "reset reset_nets_and_opts": "self",
        "save": "self, filepath",
        "load": "self, filepath, *, sync_targets=True",
    },
    ".algorithms": {
        "dqn_loss td3_loss ddpg_loss sac_loss": "q, rewards, discounts, next_q",
        "c51_loss categorical_critic_loss": "logits, rewards, discounts, next_probs, support",
        "qr_dqn_loss": "quantiles, rewards, discounts, next_quantiles, kappa",
        "project_distribution": "next_probs, rewards, discounts, support",
        "DQNSettings TD3Settings DDPGSettings SACSettings DQNLearner Batch": "",
    },
    ".algorithms:Learner": {
        "build": "self, obs, action_size",
        "outputs": "self, obs, noise, memory",
        "learn": "self, batch",
        "acting_noise": "self, rng, rows",
        "trainable variable state": "",
        "restore": "self, state",
    },
    ".data": {
        "NStepAccumulator": "num_envs, n_step, gamma",
        "ReplayBuffer": "capacity, obs_shape, action_shape",
    },
    ".envs": {"register_wrapper": "name, factory"},
    ".errors": {
        "InputError ConfigError CheckpointError TrainingError TrainingWarning NotCompiledError": ""
    },
    ".experiment.registry": {
        "AlgorithmSpec": "name, settings, learner",
        "AlgorithmSpec.derive register_algorithm get_algorithm_spec": "",
    },
    ".networks": {"C51DQN": "obs_shape, action_shape", "register_encoder": "name, factory"},
}


@pytest.mark.parametrize("place", SHOWN)
def test_what_the_manual_shows_can_be_called_as_shown(place):
    for names, parameters in SHOWN[place].items():
        for name in names.split():
            value = pkgutil.resolve_name(f"rl_training{place}{'.' if ':' in place else ':'}{name}")
            assert callable(value)
            if not parameters:
                continue
            now = inspect.signature(value).parameters
            shown = inspect.signature(eval(f"lambda {parameters}: 0")).parameters
            for index, old in enumerate(shown.values()):
                assert old.name in now, f"{name} lost {old.name}"
                assert old.default in (old.empty, now[old.name].default), f"{name}: {old}"
                if old.kind != old.KEYWORD_ONLY:
                    assert (list(now)[index], now[old.name].kind) == (old.name, old.kind), name
            inspect.signature(value).bind(**dict.fromkeys(shown))  # nothing new is required


def test_a_learner_needs_no_more_methods_than_the_manual_lists():
    assert Learner.__abstractmethods__ <= {"build", "outputs", "learn"}
