import errno
import signal

import numpy as np
import pytest
import safetensors.numpy

import rl_training
from rl_training import Callback
from rl_training.errors import TrainingError
from tests.helpers import stored
from tests.run.test_resume import At, assert_same_run
from tests.tasks import Drift


def faulty(small, fault, **fields):
    def env():
        return Drift(fault=fault, fault_at=75)

    return small(env=env, eval_env=Drift, checkpoint_interval=30, **fields)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("nan_obs", "observation .* NaN"),
        ("inf_reward", "reward .* infinite"),
        ("shape", r"shape \(2,\)"),
        ("raise", "ZeroDivisionError: the motor burned out"),
    ],
)
@pytest.mark.parametrize("reload", [True, False])
def test_a_faulty_step_stops_the_run_and_loses_nothing(small, fault, cause, reload):
    expected, model = small().learn(), faulty(small, fault)
    with pytest.raises(TrainingError, match=f"at step 75: .*{cause}.*latest.safetensors"):
        model.learn()
    assert model.total_steps == 74
    assert all(np.isfinite(column).all() for column in stored(model.agent).values())
    if reload:
        model = rl_training.load(model._run.state.location.folder.path, env=Drift)
        assert model.total_steps == 60
    assert_same_run(model.learn(), expected)


@pytest.mark.parametrize("algo", ["dqn", "td3"])
def test_a_diverged_run_stops_and_is_never_saved(small, algo, backend):
    def env():
        return Drift(algo == "td3", fault="huge_reward", fault_at=65)

    model = small(algo, env=env, backend=backend, checkpoint_interval=60, eval_interval=0)
    with pytest.raises(TrainingError, match=r"at step \d+: training diverged: .*loss is"):
        model.learn()
    with pytest.raises(TrainingError, match="diverged"):
        model.save("diverged")
    assert rl_training.load(model._run.state.location.folder.path).total_steps == 60


@pytest.mark.parametrize("event", ["on_start", "on_episode_end", "on_eval", "on_log"])
def test_a_callbacks_exception_is_named(small, event):
    expected, model = small().learn(), small()
    broken = type("Broken", (Callback,), {event: lambda *_: {}["oops"]})
    with pytest.raises(
        TrainingError, match=rf"at step \d+: .*Broken.{event} raised KeyError"
    ) as caught:
        model.learn(callbacks=[broken()])
    assert isinstance(caught.value.__cause__, KeyError)
    assert_same_run(rl_training.load(model._run.state.location.folder.path).learn(), expected)


def test_a_fault_in_evaluation_says_so(small):
    model = small(env=Drift, eval_env=lambda: Drift(fault="raise", fault_at=2))
    with pytest.raises(TrainingError, match=r"at step 40: in evaluation, .*motor"):
        model.learn()


def test_a_full_disk_keeps_the_last_checkpoint(small, monkeypatch):
    def fill_up(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    expected, model = small().learn(), small(checkpoint_interval=30)
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match=r"step 90: .*No space"):
        model.learn(
            callbacks=[At(80, lambda _: patch.setattr(safetensors.numpy, "save_file", fill_up))]
        )
    folder = model._run.state.location.folder
    assert sorted(path.stem for path in folder.latest.parent.iterdir()) == [
        "best",
        "latest",
        "previous",
    ]
    assert_same_run(rl_training.load(folder.path).learn(), expected)


@pytest.mark.parametrize(
    ("number", "raised"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
    + ([(signal.SIGHUP, SystemExit)] if hasattr(signal, "SIGHUP") else []),
)
@pytest.mark.parametrize("during", ["training", "evaluation"])
def test_a_signal_saves_then_raises(small, number, raised, during):
    if signal.getsignal(number) is signal.SIG_IGN:
        pytest.skip("this process ignores the signal, as under nohup")

    class Signalling(Drift):
        def step(self, action):
            if self.all_steps == 8:
                signal.raise_signal(number)
            return super().step(action)

    envs = (Signalling, Drift) if during == "training" else (Drift, Signalling)
    expected, handler = small().learn(), signal.getsignal(number)
    model = small(env=envs[0], eval_env=envs[1])
    with pytest.raises(raised):
        model.learn()
    assert signal.getsignal(number) is handler
    resumed = rl_training.load(model._run.state.location.folder.path, env=Drift)
    assert resumed.total_steps == (9 if during == "training" else 40)
    assert_same_run(resumed.learn(), expected)


def test_an_interrupt_raised_by_the_environment_saves_too(small):
    expected, model = small().learn(), faulty(small, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        model.learn()
    resumed = rl_training.load(model._run.state.location.folder.path, env=Drift)
    assert resumed.total_steps == 74
    assert_same_run(resumed.learn(), expected)
