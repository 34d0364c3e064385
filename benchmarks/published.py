"""Keep studies' evaluation curves in benchmarks/results, and make the results page's tables.

python -m benchmarks.published runs/auto_mujoco  keeps that study, then makes the table
python -m benchmarks.published                   makes the table
"""

import argparse
import itertools
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import rl_training
from benchmarks.control_suite import DEVELOPMENT, HELD_OUT
from rl_training.analysis.comparison import number
from rl_training.analysis.results import EVALUATION, Result, load_results
from rl_training.config.reading import read_config

RESULTS = Path(__file__).parent / "results"
STUDIES = Path(__file__).parent / "studies"
PAGE = Path(__file__).parent.parent / "docs" / "results.md"
FRESH_GAMES = 30

PUBLISHED = {
    "HalfCheetah-v5": "TD3: 7,697 ± 727. SAC: 8,593. FlashSAC: 11,481. TD7: 15,031",
    "Hopper-v5": "TD3: 2,410 ± 900. SAC: 2,160. FlashSAC: 3,674",
    "Walker2d-v5": "SAC: 2,470. FlashSAC: 6,050",
    "Ant-v5": "SAC: 3,532. FlashSAC: 6,087. SimbaV2: 6,200",
    "Humanoid-v5": "SAC: 3,015. FlashSAC: 10,570",
    "CartPole-v1": "Zoo: 500 at 50,000",
    "Acrobot-v1": "Zoo: -77 at 100,000",
    "MountainCar-v0": "Zoo: -101 at 120,000",
    "LunarLander-v3": "Zoo: 154 at 100,000",
    "Pendulum-v1": "Zoo: -152 at 20,000",
    "PongNoFrameskip-v4": "DI-engine: 20.6",
    "BreakoutNoFrameskip-v4": "Rainbow with Impala: 249 at 2.5M",
    "QbertNoFrameskip-v4": "DI-engine: 20,006 near 16M. Tianshou: 16,245",
    "SpaceInvadersNoFrameskip-v4": "DI-engine: 2,766 near 11M. Tianshou: 988.5",
}
PUBLISHED_STEPS = (1_000_000, 2_500_000, 5_000_000, 10_000_000)
CURVE_STEPS = sorted((500_000, 1_500_000, 2_000_000, *PUBLISHED_STEPS))
PUBLISHED_CURVES = {  # Dopamine's
    "BreakoutNoFrameskip-v4": {
        "C51": (4, 24, 66, 222),
        "Rainbow": (16, 44, 63, 50),
        "Rainbow with Impala": (70, 249, 211, 125),
    },
    "QbertNoFrameskip-v4": {
        "C51": (475, 1_580, 3_758, 10_229),
        "Rainbow": (1_152, 5_154, 12_527, 15_382),
        "Rainbow with Impala": (3_420, 11_753, 13_153, 15_894),
    },
    "SpaceInvadersNoFrameskip-v4": {
        "C51": (215, 449, 770, 1_239),
        "Rainbow": (401, 723, 1_111, 1_777),
        "Rainbow with Impala": (699, 1_187, 3_191, 9_708),
    },
}
CPUS = {  # by how a run's metadata ends
    "(family 6, model 85)": "Skylake",
    "(family 6, model 106)": "Ice Lake",
    "(family 6, model 207)": "Emerald Rapids",
    "(family 25, model 1)": "Zen 3",
    "(family 25, model 17)": "Zen 4",
    "(family 26, model 2)": "Zen 5",
}
_TABLE = re.compile(
    r"(<!-- (studies|variants|curves|seeds|shares) (.*?) -->\n).*?(<!-- end -->)", re.S
)

Run = dict[str, Any]


def kept(result: Result) -> Run:
    """The score is the last evaluation. On Atari it is the best checkpoint's, on fresh games."""
    steps, seconds, returns = result.series(EVALUATION)
    metadata, score = json.loads(result.folder.metadata.read_text()), returns[-1]
    if "atari.frame_skip" in result.settings:
        with rl_training.load(result.folder.best) as model:
            score = model.evaluate(num_episodes=FRESH_GAMES, seed=0)[EVALUATION]
    log = result.folder.log.read_bytes() if result.folder.log.exists() else b""
    return {
        "variant": result.variant,
        "env_id": result.env,
        "seed": result.seed,
        "cpu": metadata["hardware"]["cpu"],
        "threads": metadata["threads"],
        "gigabytes": max(map(float, re.findall(rb"Peak memory: (.*) GB", log)), default=None),
        "score": round(score, 2),
        "steps": steps.astype(int).tolist(),
        "seconds": seconds.round().astype(int).tolist(),
        "returns": returns.round(1).tolist(),
    }


def _runs(study: str) -> list[Run]:
    path = RESULTS / f"{study}.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def keep(study: str, runs: Iterable[Run]) -> None:
    """A run replaces the one of its variant, task and seed, so a study can be run in parts."""
    latest = {(run["variant"], run["env_id"], run["seed"]): run for run in (*_runs(study), *runs)}
    lines = [json.dumps(latest[key]) + "\n" for key in sorted(latest)]
    (RESULTS / f"{study}.jsonl").write_text("".join(lines))


def _span(values: list[float]) -> str:
    ends = (f"{value:,.{int(value < 3)}f}" for value in (min(values), max(values)))
    return " to ".join(dict.fromkeys(ends))


def _cpu(run: Run) -> str:
    name = next((name for end, name in CPUS.items() if run["cpu"].endswith(end)), run["cpu"])
    return name if run["threads"] == 1 else f"{name}, {run['threads']} threads"


def _row(env_id: str, runs: list[Run]) -> list[str]:
    scores = [run["score"] for run in runs]
    return [
        env_id,
        _span([run["steps"][-1] for run in runs]),
        f"**{number(statistics.fmean(scores))}**",
        "; ".join(map(number, scores)),
        PUBLISHED.get(env_id, ""),
        _span([run["seconds"][-1] / 60 for run in runs]),
        ", ".join(sorted(set(map(_cpu, runs)))),
    ]


def _table(study: str) -> str:
    tasks = itertools.groupby(_runs(study), lambda run: run["env_id"])
    header = ["Task", "Steps", "Score", "Each seed", "Published", "Minutes", "CPU"]
    return _markdown(header, [_row(env_id, list(runs)) for env_id, runs in tasks])


def _shares_table(studies: str) -> str:
    """DeepMind Control, with each task's score as a share of the best published one."""
    runs, rows = [run for study in studies.split() for run in _runs(study)], []
    for task, best in (DEVELOPMENT | HELD_OUT).items():
        split = "Held out" if task in HELD_OUT else "Tuned on"
        row = [task, split, "Not run", "", str(best), "", "", ""]
        if own := [run for run in runs if run["env_id"].endswith(f":{task}-v0")]:
            *_, score, each, _, minutes, cpu = _row(task, own)
            share = statistics.fmean(run["score"] for run in own) / best
            row[2:] = score, each, str(best), f"{share:.2f}", minutes, cpu
        rows.append(row)
    header = ["Task", "Split", "Score", "Each seed", "Best published", "Share", "Minutes", "CPU"]
    return _markdown(header, rows)


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    first, *others = (f"| {' | '.join(row)} |\n" for row in (header, *rows))
    return first + "|---" * len(header) + "|\n" + "".join(others)


def _curves_table(study: str) -> str:
    def cells(steps: Iterable[int], returns: Iterable[float]) -> list[str]:
        curve = dict(zip(steps, map(number, returns), strict=True))
        return [curve.get(step, "") for step in CURVE_STEPS]

    rows = []
    for env_id, runs in itertools.groupby(_runs(study), lambda run: run["env_id"]):
        if published := PUBLISHED_CURVES.get(env_id):
            for run in runs:
                name = f"**Ours, seed {run['seed']}**"
                rows.append([env_id, name, *cells(run["steps"], run["returns"])])
            rows += [["", name, *cells(PUBLISHED_STEPS, y)] for name, y in published.items()]
    return _markdown(["Task", "Learner", *(f"{step / 1e6:g}M" for step in CURVE_STEPS)], rows)


def _seeds_table(study: str) -> str:
    rows = []
    for env_id, group in itertools.groupby(_runs(study), lambda run: run["env_id"]):
        runs = list(group)
        mean = number(statistics.fmean(run["score"] for run in runs))
        shared = [env_id, f"**{mean}**", PUBLISHED.get(env_id, "")]
        for run in runs:
            own = [str(run["seed"]), number(run["score"]), f"{run['steps'][-1]:,}"]
            own += [_span([run["seconds"][-1] / 60]), str(run["gigabytes"] or ""), _cpu(run)]
            rows.append([*shared, *own])
            shared = [""] * len(shared)
    header = ["Task", "Mean", "Published", "Seed", "Score", "Steps", "Minutes", "Peak GB"]
    return _markdown([*header, "CPU"], rows)


def _variants_table(study: str) -> str:
    """A cell is the mean of all evaluations, so it counts how soon a run learns, and how well."""
    means = defaultdict(list)
    for run in _runs(study):
        means[run["variant"], run["env_id"]].append(statistics.fmean(run["returns"]))

    def cell(values: list[float]) -> str:
        error = f" ± {number(statistics.stdev(values) / len(values) ** 0.5)}" if values[1:] else ""
        return number(statistics.fmean(values)) + error

    planned = read_config(STUDIES / f"{study}.yaml").values
    envs = list(planned["envs"])
    rows = [[name, *(cell(means[name, env]) for env in envs)] for name in planned["variants"]]
    return _markdown([f"`{study}`", *envs], rows)


def filled(page: str) -> str:
    tables = {"studies": _table, "variants": _variants_table}
    tables |= {"curves": _curves_table, "seeds": _seeds_table, "shares": _shares_table}

    def table(match: re.Match[str]) -> str:
        opening, kind, study, closing = match.groups()
        return f"{opening}\n{tables[kind](study)}\n{closing}"

    return _TABLE.sub(table, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("studies", nargs="*", type=Path)
    for study in parser.parse_args().studies:
        results = load_results([study])[0]
        if not all(result.finished for result in results):
            parser.error(f"{study} has unfinished runs.")
        keep(study.name, map(kept, results))
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
