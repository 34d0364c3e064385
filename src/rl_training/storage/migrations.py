"""Bringing the state in a file of an earlier format up to the present one, as it is read.

Format 1 has an entry for each environment and for each step that waits in an n-step window.
Format 2 has an array for each field, so its header has one size however many there are.
Format 3 has the policy's wrappers, the state of automatic scaling, and a checksum of each
observation of a running episode. A run of format 2 keeps that format's defaults and conventions.
"""

from typing import Any

import numpy as np

from rl_training.storage.tree import Tree, read


def _stacked(arrays: list[Any], missing: float = 0) -> np.ndarray | None:
    known = [None if one is None else read(one, one.shape, one.dtype) for one in arrays]
    sample = next((one for one in known if one is not None), None)
    if sample is None:
        return None
    filler = np.full_like(sample, missing)
    return np.stack([filler if one is None else one for one in known]).reshape(len(known), -1)


def _episodes(rows: list[Tree]) -> Tree:
    waiting = [step for row in rows for step in row["queue"]]
    return {
        "running": np.array([row["obs"] is not None for row in rows]),
        **{key: _stacked([row[key] for row in rows]) for key in ("obs", "memory", "next_memory")},
        "allowed": _stacked([row["allowed"] for row in rows], missing=True),
        "actions": _stacked([row["action"] for row in rows]),
        "last_stored": np.array([row["last_stored"] for row in rows], np.int64),
        "windows": {
            "lengths": np.array([len(row["queue"]) for row in rows], np.int64),
            "obs": _stacked([step["obs"] for step in waiting]),
            "actions": _stacked([step["action"] for step in waiting]),
            "rewards": np.array([step["reward"] for step in waiting], float),
        },
    }


def _records(episodes: list[Tree], actions: Tree) -> Tree:
    width = np.size(actions["low"]) if actions["type"] == "Box" else 1
    logs = [log for episode in episodes if (log := episode["actions"]) is not None]
    logs = [read(log, log.shape).reshape(-1, width) for log in logs]
    return {
        "seeds": np.array([episode["seed"] for episode in episodes], np.int64),
        "lengths": np.array([episode["steps"] for episode in episodes], np.int64),
        "returns": np.array([episode["total_reward"] for episode in episodes], float),
        "ended": np.array([episode["ended"] for episode in episodes], bool),
        "recorded": np.array([episode["actions"] is not None for episode in episodes]),
        "actions": np.concatenate([np.zeros((0, width), np.float32), *logs]),
        "obs": _stacked([episode["obs"] for episode in episodes]),
        "first_statistics": None,
    }


def _from_1(tree: Tree) -> None:
    for part in tree["agent"]["observations"]:
        if part["type"] == "Image":
            part["padded"] = False
    core = tree["agent"]["core"]
    core["schedule_lead"] = 0
    core["learner"] |= {"not_compiled": None, "torch_seed": None}
    for network in core["learner"]["networks"].values():
        network |= {"target_fixed": network["fixed"], "training": [], "frozen": []}
    if core["normalizer"]:
        core["normalizer"]["floors"] = np.array([1e-8, 0.0])  # what its networks were trained with
    if "run" in tree:
        tree["run"]["own_environments"] = None  # not known
    if experience := core["experience"]:
        experience["episodes"] = _episodes(experience.pop("rows"))
        for store in experience["replay"]["images"]:
            del store["recent"]  # where repeats were looked for
            used = read(store["slots"], store["slots"].shape, store["slots"].dtype)
            store["free"] = np.setdiff1d(np.arange(store["frames"].shape[0]), used).astype(np.int32)
    if collector := tree.get("run", {}).get("collector"):
        collector["stepped"], collector["statistics"] = collector["turn"], None
        names = {wrapper["name"].lower() for wrapper in tree["run"]["config"]["wrappers"]}
        collector["had_wrapped_scores"] = bool(names & {"clipreward", "normalizereward"})
        if collector["episodes"] is not None:
            collector["episodes"] = _records(collector["episodes"], tree["agent"]["actions"])


def defaults_of(version: int, settings: Tree) -> Tree:
    """The defaults that have changed since this format, as they were for these active settings."""
    if version > 2:
        return {}
    defaults: Tree = {"normalize_obs": False, "normalize_reward": False}
    if {"alpha", "expectile"} & settings.keys():  # TD3+BC and IQL always normalised
        del defaults["normalize_obs"]
    if "v_min" in settings:
        defaults |= {"v_min": -10.0, "v_max": 10.0}
    if "policy_checkpoints" in settings:
        defaults["cloning"] = 0.0
    return defaults


def _from_2(tree: Tree) -> None:
    agent, core = tree["agent"], tree["agent"]["core"]
    defaults = defaults_of(2, agent["settings"])
    if any(part.get("is_mask") for part in agent["observations"]):
        defaults["obey_mask"] = True
    agent["settings"] = defaults | agent["settings"]
    if agent["learner"] == "TD3Learner" and "policy_delay" not in agent["settings"]:
        agent["learner"] = "DDPGLearner"
    core["learner"] = {"variables": {}, "acts_on_torch": False} | core["learner"]
    if core["experience"]:
        core["experience"]["replay"].setdefault("origins", None)
    core.setdefault("return_range", None)
    core |= {"reward_sizes": None, "scales_settled": True}
    if core["normalizer"]:
        core["normalizer"] |= {"ranges": None, "on": True}
    if run := tree.get("run"):
        run["config"]["algo_kwargs"] = defaults | run["config"]["algo_kwargs"]
        _run_from_2(run, defaults)
        if run["collector"].pop("had_wrapped_scores"):
            run["collector"] |= {"recent": [], "measured": []}
            run["progress"]["warning"] = (
                f"This run's scores up to step {core['total_steps']:,} are of the wrapped rewards, "
                "and later ones are of the raw task. They cannot be compared, so its best "
                "checkpoint may not be the best."
            )


def _run_from_2(run: Tree, defaults: Tree) -> None:
    config, dataset = run["config"], run["config"].get("dataset")
    rules = "scores_task_rewards", "needs_autoreset_mode", "copies_queued_obs", "follows_budget"
    run["conventions"] = dict.fromkeys(rules, False)
    run["wrapping"] = None  # not known, so its policy takes what its wrappers give
    has_env = config["env_id"] or any((run["own_environments"] or {}).values())
    keys = dataset if isinstance(dataset, dict) else {}
    stated = any(map(keys.get, ("action_low", "action_high", "num_actions")))
    obs, guessed = keys.get("obs"), bool(dataset and not (has_env or stated))
    parts = {f"obs.{k}": x for k, x in obs.items()} if isinstance(obs, dict) else {"obs": obs}
    columns = {k: x for k, x in (parts | {"actions": keys.get("actions")}).items() if x}
    run["collector"].setdefault("measured", [])
    run["progress"].setdefault("given_to_auto", None)
    run["progress"] |= {
        "defaults": defaults,
        "horizon": {"longest": 0, "endless": True},  # every episode was cut at 10,000 steps
        "sources": {"columns": columns, "guessed_actions": guessed},
    }
    if (record := run["collector"]["episodes"]) is not None:
        if "rounds" in record:
            record["checks"] = None
        else:
            record["checked"] = np.zeros(record["seeds"].shape, bool)
            record["checks"] = np.zeros(0, np.uint32)


def _without_precision(tree: Tree) -> None:
    """A file of any format that names no precision was trained in float32."""
    if agent := tree.get("agent"):
        config = (tree.get("run") or {}).get("config", {})
        for keys in (agent["core"]["surroundings"], agent["options"], config):
            keys.setdefault("precision", "float32")


def migrate(tree: Tree, version: int) -> None:
    for step in [_from_1, _from_2][version - 1 :]:
        step(tree)
    _without_precision(tree)
