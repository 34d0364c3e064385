"""What a full million-step HalfCheetah replay costs: checkpoint time, memory and step time."""

import statistics
import tempfile
import time
from pathlib import Path

from rl_training import TD3
from rl_training.machine import peak_memory
from rl_training.run.loop import CHECKPOINT_SECONDS


def resident_megabytes() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


def filled(capacity: int, folder: str) -> TD3:
    settings = {"buffer_capacity": capacity, "learning_starts": capacity}
    model = TD3(
        env_id="HalfCheetah-v5",
        device="cpu",
        eval_interval=0,
        output_dir=folder,
        algo_kwargs=settings,
    )
    model.learn(capacity + 100)
    return model


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        models = {capacity: filled(capacity, folder) for capacity in (100_000, 1_000_000)}
        full, before, seconds = models[1_000_000], resident_megabytes(), []
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        for _ in range(5):
            start = time.perf_counter()
            size = full.save(Path(folder, "model")).stat().st_size
            seconds.append(time.perf_counter() - start)
        save = statistics.median(seconds)
        print(
            f"A checkpoint of {size / 1e6:.0f} MB takes {save:.2f} s (at most {max(seconds):.2f}),"
        )
        print(f"which is {save / CHECKPOINT_SECONDS:.2%} of the default interval.")
        if peak := peak_memory():
            print(f"Saving raises peak memory by {peak / 2**20 - before:.1f} MB.")

        rates: dict[int, list[float]] = {capacity: [] for capacity in models}
        memory = []
        for _ in range(5):
            for capacity, model in models.items():
                total = model.total_steps // 1000 * 1000 + 2000
                rates[capacity].append(model.learn(total).metrics["steps_per_second"])
            memory.append(round(resident_megabytes()))
        for capacity, found in rates.items():
            print(f"Replay of {capacity:,}: {statistics.median(found):.0f} steps/s.")
        print(f"Resident memory every 4,000 steps after that: {memory} MB.")


if __name__ == "__main__":
    main()
