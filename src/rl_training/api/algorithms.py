"""A managed class for each built-in algorithm. Each takes the arguments of `ManagedAlgorithm`."""

from rl_training.api.managed import ManagedAlgorithm


class Auto(ManagedAlgorithm, algo="auto"):
    """Chooses an algorithm and its settings for the task. `config` shows what it chose."""


class DQN(ManagedAlgorithm, algo="dqn"):
    """Deep Q-learning, for discrete actions."""


class NStepDQN(ManagedAlgorithm, algo="n_step_dqn"):
    """DQN with 3-step returns by default."""


class C51(ManagedAlgorithm, algo="c51"):
    """Categorical DQN, which learns a distribution of returns for each action."""


class Rainbow(ManagedAlgorithm, algo="rainbow"):
    """C51 with prioritized replay, a dueling head, noisy layers, double and 3-step returns."""


class QRDQN(ManagedAlgorithm, algo="qr_dqn"):
    """Quantile regression DQN, which learns return distributions and needs no range for them."""


class TD3(ManagedAlgorithm, algo="td3"):
    """Twin delayed deterministic policy gradient, for continuous actions."""


class DDPG(ManagedAlgorithm, algo="ddpg"):
    """Deep deterministic policy gradient, for continuous actions."""


class SAC(ManagedAlgorithm, algo="sac"):
    """Soft actor-critic with a learned temperature, for continuous actions."""


class TD7(ManagedAlgorithm, algo="td7"):
    """TD3 with learned embeddings, priorities and policy checkpoints, for continuous actions."""


class IQN(ManagedAlgorithm, algo="iqn"):
    """Implicit quantile networks, which learn the return's quantile at every level."""


class TD3BC(ManagedAlgorithm, algo="td3_bc"):
    """TD3 that stays near the actions of a `dataset`."""


class IQL(ManagedAlgorithm, algo="iql"):
    """Implicit Q-learning, which imitates the better actions of a `dataset`."""
