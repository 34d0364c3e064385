import pytest


def verdicts(outcome):
    return {topic: text.partition(":")[0] for topic, text in outcome.values.items()}


@pytest.mark.parametrize(
    ("env_id", "fitting"), [("CartPole-v1", "c51, dqn"), ("Pendulum-v1", "td3")]
)
def test_a_sound_environment_passes(cli, env_id, fitting):
    outcome = cli("doctor", env_id)
    assert (outcome.status, set(verdicts(outcome).values())) == (0, {"ok"})
    assert fitting in outcome.values["algorithms"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["Drift-v0"], set()),
        (["Unseeded-v0"], {"seeding", "exact_resume"}),
        (["Drift-v0", "--set", "wrappers=[NormalizeReward]"], {"exact_resume"}),
        (["Sloppy-v0"], {"observations", "observation_scale", "reward_scale"}),
    ],
)
def test_each_flaw_gets_its_own_warning(cli, arguments, expected):
    outcome = cli("doctor", *arguments, "--set", "env_kwargs.max_episode_steps=50")
    assert {topic for topic, verdict in verdicts(outcome).items() if verdict != "ok"} == expected


def test_an_endless_episode_is_reported(cli):
    outcome = cli("doctor", "Drift-v0", "--set", "env_kwargs.limit=null")
    assert outcome.values["time_limit"].startswith("warning: no time limit")
    assert "had not ended" in outcome.values["time_limit"]


def test_what_would_stop_a_run_is_an_error(cli):
    outcome = cli("doctor", "Drift-v0", "--set", "env_kwargs={fault: nan_obs, fault_at: 40}")
    assert outcome.status == 1
    assert "at step 40" in outcome.values["stepping"]
    assert "NaN" in outcome.values["stepping"]
