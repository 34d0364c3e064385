"""A copy of a run's metrics for TensorBoard."""

from rl_training.run.callbacks import Metrics
from rl_training.run.folder import RunFolder


class TensorBoardLog:
    """It begins anew from `metrics.jsonl`, so a resumed run shows no step twice."""

    def __init__(self, folder: RunFolder) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for old in folder.tensorboard.glob("events.out.tfevents.*"):
            old.unlink()
        self._writer = SummaryWriter(str(folder.tensorboard), flush_secs=10)
        for line in folder.read_metrics():
            self.add(*line)

    def add(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()
