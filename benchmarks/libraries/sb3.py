import gymnasium
import stable_baselines3
import torch
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from benchmarks.libraries.baselines import learn
from benchmarks.workloads import Watch, Workload


class NatureConvolutions(NatureCNN):
    """SB3's Nature CNN without its linear layer, which rl-training's encoder does not have."""

    def __init__(self, observation_space: gymnasium.Space) -> None:
        super().__init__(observation_space, features_dim=1)
        self._features_dim, self.linear = self.linear[0].in_features, nn.Identity()


def train(workload: Workload, watch: Watch, threads: int) -> None:
    torch.set_num_threads(threads)
    cnn = {}
    if workload.continuous:  # the actor has one encoder, and the twin critics share another
        cnn = {
            "features_extractor_class": NatureConvolutions,
            "share_features_extractor": False,
            "net_arch": list(workload.hidden_sizes),
        }
    learn(stable_baselines3, workload, watch, cnn)
