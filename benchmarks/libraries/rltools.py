import gymnasium
import rltools

from benchmarks import workloads
from benchmarks.workloads import Watch, Workload


def train(workload: Workload, watch: Watch, threads: int) -> None:
    """Its threads are set by MKL_NUM_THREADS."""

    def make() -> gymnasium.Env:
        return watch(gymnasium.wrappers.RescaleAction(gymnasium.make(workload.env_id), -1, 1))

    width, layers = workload.hidden_sizes[0], len(workload.hidden_sizes) + 1
    module = rltools.TD3(
        make,
        interface_name=f"width_{width}",
        enable_evaluation=False,
        GAMMA=workloads.GAMMA,
        ACTOR_BATCH_SIZE=workload.batch_size,
        CRITIC_BATCH_SIZE=workload.batch_size,
        N_WARMUP_STEPS=workloads.LEARNING_STARTS,
        STEP_LIMIT=10**9,
        REPLAY_BUFFER_CAP=workloads.BUFFER_CAPACITY,
        EPISODE_STEP_LIMIT=gymnasium.spec(workload.env_id).max_episode_steps,
        ACTOR_HIDDEN_DIM=width,
        ACTOR_NUM_LAYERS=layers,
        CRITIC_HIDDEN_DIM=width,
        CRITIC_NUM_LAYERS=layers,
        OPTIMIZER_ALPHA=workloads.LEARNING_RATE,
    )
    state = module.State(0)
    while not state.step():
        pass
