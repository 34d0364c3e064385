"""The speed workloads. Every library gets the same networks, batch, update ratio and warm-up."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import gymnasium

LEARNING_STARTS = 500
LEARNING_RATE = 1e-3
GAMMA = 0.99
EPSILON = 0.05
TARGET_INTERVAL = 500
MAX_GRAD_NORM = 10.0  # DQN only: SB3 always clips it
BUFFER_CAPACITY = 100_000

Watch = Callable[[gymnasium.Env], gymnasium.Env]  # wraps the environment that an agent steps

gymnasium.register("MovingDot-v0", "benchmarks.moving_dot:MovingDot", max_episode_steps=100)


@dataclass(frozen=True)
class Workload:
    title: str
    algo: str
    env_id: str
    hidden_sizes: tuple[int, ...]
    batch_size: int
    peers: tuple[str, ...]
    macs: tuple[int, ...]  # multiply-adds of each layer for one sample; for TD3, of the actor
    n_step: int = 1
    train_frequency: int = 1
    encoder: str = "auto"
    encoder_macs: tuple[int, ...] = ()  # for SAC, of the convolutions that come before `macs`
    buffer_capacity: int = BUFFER_CAPACITY
    sequence_length: int = 0  # above 0, the second layer is an LSTM and a sample is a sequence
    burn_in: int = 0
    own_loss: bool = False  # whether the loss is a Huber loss from outside the package
    subclass: bool = False  # whether the learner is a subclass from outside, which adds nothing
    num_envs: int = 1  # above 1, the copies of the id's own vector environment
    tensor: bool = False  # whether we step the id's TensorEnv, as rejax steps its JAX version
    beside: str | None = None  # another workload, which ours also runs in turn with this one

    @property
    def continuous(self) -> bool:
        return self.algo in ("td3", "sac", "tqc", "crossq")

    def with_replay(self, capacity: int) -> "Workload":
        return replace(self, buffer_capacity=capacity or self.buffer_capacity)

    def flops_per_step(self) -> float:
        """The arithmetic that the updates cannot do without. Acting is left out.

        Sequences count as whole and as burned in, which is an upper bound: the first of an episode
        has no burn-in, and the last is cut short.
        """

        def trained(macs: tuple[int, ...]) -> int:  # forward, and both gradients but the input's
            return 3 * sum(macs) - macs[0]

        if self.continuous:
            first, *middle, last = self.macs
            critic = (first + last, *middle, self.hidden_sizes[-1])
            critics = sum(self.macs) + 2 * sum(critic) + 2 * trained(critic)
            judged = 2 * sum(critic) - first  # one critic's value of an action, and its slope
            actor = trained(self.macs)
            macs = critics + ((actor + judged) / 2 if self.algo == "td3" else actor + 2 * judged)
            if self.encoder_macs:
                # The actor's encoder and the critics' are each trained, so three heads need their
                # input's gradient. Two more passes make the target, and one judges the actions.
                macs += 2 * trained(self.encoder_macs) + 3 * first + 3 * sum(self.encoder_macs)
        elif self.sequence_length:
            # Both networks burn in, and the target's core also passes the first observation.
            macs = self.sequence_length * (trained(self.macs) + sum(self.macs))
            macs += (2 * self.burn_in + 1) * sum(self.macs[:2])
        else:
            macs = trained(self.macs) + (2 if self.algo == "c51" else 1) * sum(self.macs)
        return 2 * macs * self.batch_size / self.train_frequency


WORKLOADS = {
    "A": Workload(
        "small DQN",
        "dqn",
        "CartPole-v1",
        (64, 64),
        64,
        ("sb3", "sbx", "rejax"),
        (4 * 64, 64 * 64, 64 * 2),
    ),
    "B": Workload(
        "small C51",
        "c51",
        "CartPole-v1",
        (64, 64),
        64,
        ("tianshou",),
        (4 * 64, 64 * 64, 64 * 102),
        n_step=3,
    ),
    "C": Workload(
        "small TD3",
        "td3",
        "Pendulum-v1",
        (64, 64),
        100,
        ("sb3", "sbx", "rltools", "rejax"),
        (3 * 64, 64 * 64, 64),
    ),
    "D": Workload(
        "large TD3",
        "td3",
        "HalfCheetah-v5",
        (256, 256),
        256,
        ("sb3", "sbx", "rltools"),
        (17 * 256, 256 * 256, 256 * 6),
    ),
    "E": Workload(
        "Atari DQN",
        "dqn",
        "PongNoFrameskip-v4",
        (512,),
        32,
        ("sb3", "sbx"),
        (400 * 256 * 32, 81 * 512 * 64, 49 * 576 * 64, 3136 * 512, 512 * 6),
        train_frequency=4,
        encoder="nature",
    ),
    "F": Workload(
        "MinAtar C51",
        "c51",
        "MinAtar/Breakout-v1",
        (128,),
        32,
        ("tianshou",),
        (64 * 36 * 16, 1024 * 128, 128 * 153),
        encoder="small",
    ),
}
WORKLOADS["G"] = replace(
    WORKLOADS["C"], title="small SAC", algo="sac", peers=("sb3", "sbx", "rejax")
)
WORKLOADS["H"] = replace(WORKLOADS["D"], title="large SAC", algo="sac", peers=("sb3", "sbx"))
WORKLOADS["U"] = replace(WORKLOADS["A"], title="own loss", peers=(), own_loss=True, beside="A")
WORKLOADS["R"] = replace(
    WORKLOADS["A"],
    title="LSTM DQN",
    peers=(),
    batch_size=32,
    macs=(4 * 64, (64 + 64) * 4 * 64, 64 * 64, 64 * 2),
    sequence_length=16,
    burn_in=4,
)
WORKLOADS["P"] = Workload(
    "pixel SAC",
    "sac",
    "MovingDot-v0",
    (256, 256),
    32,
    ("sb3",),
    (3136 * 256, 256 * 256, 256 * 2),
    encoder="nature",
    encoder_macs=(400 * 192 * 32, 81 * 512 * 64, 49 * 576 * 64),
    buffer_capacity=10_000,  # SB3 takes 42 kB for each transition
)
WORKLOADS["V"] = replace(
    WORKLOADS["A"],
    title="vector DQN",
    peers=("rejax", "bare"),
    num_envs=256,
    batch_size=256,
    train_frequency=256,
)
WORKLOADS["S"] = replace(WORKLOADS["U"], title="empty subclass", own_loss=False, subclass=True)
for _name in "AV":
    WORKLOADS[f"{_name}T"] = replace(
        WORKLOADS[_name], title=f"{_name} as a TensorEnv", peers=("rejax",), tensor=True
    )
# The network chooses every action, and every step is stored.
WORKLOADS["N"] = replace(
    WORKLOADS["A"], title="no updates", peers=("bare",), train_frequency=10**12
)

# The algorithms in examples/, on the task, sizes and batch of A or G. Their arithmetic is not
# counted, and their own settings keep their defaults.
EXAMPLES = {
    algo: replace(WORKLOADS[like], title=title, algo=algo, peers=(), macs=())
    for algo, title, like in (
        ("munchausen_dqn", "Munchausen DQN", "A"),
        ("tqc", "TQC", "G"),
        ("crossq", "CrossQ", "G"),
        ("discrete_sac", "Discrete SAC", "A"),
    )
}
