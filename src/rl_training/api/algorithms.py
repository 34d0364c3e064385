"""A managed class for each built-in algorithm. Each takes the arguments of `ManagedAlgorithm`."""

from rl_training.api.managed import ManagedAlgorithm


class Auto(ManagedAlgorithm):
    """Chooses an algorithm and its settings for the task. `config` shows what it chose."""

    algo_name = "auto"


class DQN(ManagedAlgorithm):
    """Deep Q-learning, for discrete actions."""

    algo_name = "dqn"


class NStepDQN(ManagedAlgorithm):
    """DQN with 3-step returns by default."""

    algo_name = "n_step_dqn"


class C51(ManagedAlgorithm):
    """Categorical DQN, which learns a distribution of returns for each action."""

    algo_name = "c51"


class Rainbow(ManagedAlgorithm):
    """C51 with prioritized replay, a dueling head, noisy layers, double and 3-step returns."""

    algo_name = "rainbow"


class QRDQN(ManagedAlgorithm):
    """Quantile regression DQN, which learns return distributions and needs no range for them."""

    algo_name = "qr_dqn"


class TD3(ManagedAlgorithm):
    """Twin delayed deterministic policy gradient, for continuous actions."""

    algo_name = "td3"


class DDPG(ManagedAlgorithm):
    """Deep deterministic policy gradient, for continuous actions."""

    algo_name = "ddpg"


class SAC(ManagedAlgorithm):
    """Soft actor-critic with a learned temperature, for continuous actions."""

    algo_name = "sac"


class TD7(ManagedAlgorithm):
    """TD3 with learned embeddings, priorities and policy checkpoints, for continuous actions."""

    algo_name = "td7"


class IQN(ManagedAlgorithm):
    """Implicit quantile networks, which learn the return's quantile at every level."""

    algo_name = "iqn"


class TD3BC(ManagedAlgorithm):
    """TD3 that stays near the actions of a `dataset`."""

    algo_name = "td3_bc"


class IQL(ManagedAlgorithm):
    """Implicit Q-learning, which imitates the better actions of a `dataset`."""

    algo_name = "iql"
