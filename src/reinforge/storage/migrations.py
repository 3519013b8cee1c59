"""Upgrades the sections of a checkpoint in an older format as they are read.

Users choose some keys, such as the names of policies and of observations. So whatever is renamed here is found by its
path from the section's root, and never by its key alone.

Some things cannot be worked out from a checkpoint, so the present format allows them:

- a policy that does not identify the dataset that it learned from;
- an optimiser with one step count for all its parameters;
- None for the `totals`, `infos`, `names` or `returns` of episodes in progress, which then are those of their replay;
- None for the `scoring`, which is the digest of the settings that a score depends on.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from reinforge.core.errors import CheckpointError, ReinforgeError
from reinforge.data.replay.frames import FrameStore, is_stacked, may_be_stacked
from reinforge.storage.yaml_form import parse_yaml

Tree = dict[str, Any]
Read = Callable[[str], Any]
"""Returns a section as it was stored."""


def upgraded(version: int, section: str, read: Read) -> Any:
    """Returns a section in the present format."""
    tree = read(section)
    if version == 1 and section in _FROM_FORMAT_1:
        _FROM_FORMAT_1[section](tree, read)
        _add_statistics(tree)
    return tree


def add_discounts(policies: Tree, read_config: Callable[[], Tree]) -> None:
    """Format 1 has the discount only in the run's settings. There it is certain if all policies share the algorithm."""
    lacking = [entry["spec"] for entry in policies.values() if entry["trained"] and "gamma" not in entry["spec"]]
    if lacking:
        with suppress(ReinforgeError):
            settings = read_config()
            algorithm = settings.get("algorithm")
            if isinstance(algorithm, dict) and not settings.get("policies"):
                for spec in lacking:
                    spec["gamma"] = algorithm.get("gamma")


def _rename(tree: Tree, **new_names: str) -> None:
    for old, new in new_names.items():
        tree[new] = tree.pop(old)


def _by_learner(tree: Tree, training: Tree) -> list[Tree]:
    """Returns what each learner has saved. Format 1 has a list of them only if they were Ray actors."""
    if training["layout"]["learners"]:
        return list(tree["learners"])
    return [dict(tree)]


# The statistics of the connectors `normalize` and `scale_reward`, in a `state_dict`.
_STATISTICS = re.compile(r"((?:.*\.)?)(moments\.\d+|returns)\.variance")
_IN_PIPELINE = re.compile(r"(.*\.)?connectors\.\d+\.")
_USUAL_EPSILON = 1e-8


def _missing_statistics(weights: Mapping[Any, Any]) -> Tree:
    """Returns the buffers that a `state_dict` lacks. It has learned with the usual epsilon, and seen no outlier."""
    added: Tree = {}
    for key, variance in weights.items():
        found = _STATISTICS.fullmatch(str(key))
        if found is None or not isinstance(variance, torch.Tensor) or variance.dtype != torch.float64:
            continue
        connector, statistics = found.groups()
        prefix = f"{connector}{statistics}."
        is_built_in = _IN_PIPELINE.fullmatch(connector) or f"{prefix}adaptive" in weights
        if not (is_built_in and f"{prefix}mean" in weights and f"{prefix}count" in weights):
            continue
        added[f"{prefix}epsilon"] = torch.full_like(variance, _USUAL_EPSILON)
        added[f"{prefix}adaptive"] = torch.tensor(False)
        if statistics == "returns":
            added[f"{connector}absurd.largest"] = torch.zeros(3, dtype=torch.float64)
        else:
            added[f"{prefix}outliers.count"] = torch.zeros_like(variance)
            added[f"{prefix}outliers.latest"] = torch.zeros_like(variance)
    return {key: buffer for key, buffer in added.items() if key not in weights}


def _add_statistics(tree: Any) -> None:
    """Completes the statistics wherever they are, since a user's objective or callback may hold a copy of a policy."""
    match tree:
        case dict():
            tree |= _missing_statistics(tree)
            parts = list(tree.values())
        case [str("state"), [str("dict"), list(pairs)]]:
            # This is the packed `state_dict` of a module that is no submodule, such as one in a list.
            missing = _missing_statistics({str(key[1]): value[1] for key, value in pairs})
            pairs += [[["value", key], ["array", buffer]] for key, buffer in missing.items()]
            parts = pairs
        case list():
            parts = tree
        case _:
            return
    for part in parts:
        _add_statistics(part)


def _critic(weights: Mapping[str, Any], may_value_actions: bool) -> Tree | None:
    """Returns the deployed critic among these weights. Format 1 tells its kind only by their names."""
    if {"value.weight", "targets.variance"} <= weights.keys():
        kind = "state"
        prefixes: tuple[str, ...] = ("value.", "targets.")
    elif may_value_actions and any(name.startswith("critics.networks.0.") for name in weights):
        kind = "action"
        prefixes = ("critics.",)
    else:
        return None
    return {"kind": kind, "weights": {name: tensor for name, tensor in weights.items() if name.startswith(prefixes)}}


def _policies(policies: Tree, read: Read) -> None:
    objectives = {}
    if not any("critic" in policy for policy in policies.values()):
        # The critics are then only in the state for resuming. Acting needs none, so that may be damaged or missing.
        with suppress(CheckpointError):
            training = read("training")
            objectives = {name: own["objective"] for name, own in _by_learner(training["updater"], training)[0].items()}
    for name, policy in policies.items():
        weights = policy.get("critic", objectives.get(name, {}))
        # A user's objective may have `critics` of its own, but only a built-in one counts its updates there.
        policy["critic"] = _critic(weights, may_value_actions="critic" in policy or "_extra_state" in weights)


def _pool(pool: Tree, read: Read) -> None:
    pool.setdefault("recent_returns", [])
    pool.setdefault("largest_margin", 0.0)


def _evaluation(evaluation: Tree, read: Read) -> None:
    evaluation["scoring"] = None
    evaluation["costs"] = {}


def _env(env: Tree | None) -> list[Any]:
    """Upgrades an adapter's state, whose own keys tell its kind. It takes out and returns what the envs kept."""
    if env is None:
        return []
    lasting: list[Any] = []
    if "workers" in env:
        lasting = [{"lasting": _env(own), "newer": []} for own in env["workers"]]
    elif "worlds" in env:
        _rename(env, worlds="envs")
        lasting = [{} for _ in env["envs"]]
        for own in env["envs"]:
            _rename(own, due="ready")
            own.setdefault("own_generators", {})
            own.setdefault("patience", 0)
            own["infos"] = None
            own["names"] = None
    elif "began" in env:
        _rename(env, due="ready")
        env["lengths"] = [env["clock"] - began for began in env.pop("began")]
        env.setdefault("own_generators", [{} for _ in env["lengths"]])
        env["totals"] = None
        lasting = [{} for _ in env["lengths"]]
    elif "due" in env:
        _rename(env, due="ready")
        env["returns"] = None
        env["totals"] = None
    return list(env.pop("lasting", lasting))


def _runner(runner: Tree) -> list[Any]:
    """Upgrades a runner's state. It takes out and returns what the envs kept."""
    runner["slots"] = {
        "next_trajectory": runner.pop("streams"),
        "slots": runner.pop("roster"),
        "episodes": runner.pop("games"),
    }
    _rename(runner, casting="router")
    router = runner["router"]
    _rename(router, lanes="players")
    for player in router["players"].values():
        # Scripts and language models have none of these.
        if "recorder" in player:
            _rename(player, recorder="builder", agents="state")
            player.setdefault("attributes", {})
    if "benches" in router:
        _rename(router, benches="slots", seated="loaded")
    return _env(runner["env"])


def _collector(training: Tree) -> None:
    # Format 1 does not say when an env attribute was set, so each counts as newer than what the envs kept.
    newer = list(parse_yaml(training["env_attributes"], "the checkpoint") or {})
    collector = training["collector"]
    if training["layout"]["runners"]:
        _rename(collector, lives="generations")
        # A runner that was down has no state.
        lasting = [_runner(runner) if runner else [] for runner in collector["runners"]]
        collector["kept"] = [{"lasting": own, "newer": newer} for own in lasting]
    else:
        collector["kept"] = {"lasting": _runner(collector), "newer": newer}


_REWARD_EXPONENTS = 280


def _learner(learner: Tree) -> None:
    held: Tree = {"attributes": {}, "held": {}, "constructed": {}, "unsaved": []}
    learner["objective_state"] = held | learner.pop("holdings", {})
    learner["rate_factors"] = {}
    # A run without this state has learned in the env's own unit of reward, and keeps it.
    learner.setdefault("reward_unit", {"counts": np.zeros(_REWARD_EXPONENTS), "is_open": False})


def _training(training: Tree, read: Read) -> None:
    training.setdefault("processes", 0)
    training["data_checksums"] = training.pop("prompts", {})
    training["scoring"] = None
    _rename(training, tally="stats")
    training["learners"] = _by_learner(training.pop("updater"), training)
    for policies in training["learners"]:
        for learner in policies.values():
            _learner(learner)
    # Offline training has no runner.
    if training["collector"]:
        _collector(training)


_ROWS_TOGETHER = 4096


def _stacks(buffer: Tree) -> Tree:
    """Takes the columns of stacked frames out of a buffer that holds each stack whole, and stores each frame once."""
    columns = buffer["columns"]
    rows = len(columns["next"])
    oldest_first = np.arange(buffer["written"] - rows, buffer["written"]) % buffer["capacity"]
    stacks = {}
    for name, column in list(columns.items()):
        is_input = name.startswith(("observation", "state"))
        if rows and is_input and may_be_stacked(column[:1]) and is_stacked(column, columns["next"]):
            store = FrameStore(column[:1], buffer["capacity"])
            for part in np.array_split(oldest_first, rows // _ROWS_TOGETHER + 1):
                store.write(part, column[part], columns["previous"][part])
            stacks[name] = store.state_dict(rows)
            del columns[name]
    return stacks


def _replay(replay: Tree, read: Read) -> None:
    learners = _by_learner(replay, read("training"))
    replay.clear()
    replay["learners"] = learners
    for policies in learners:
        for own in policies.values():
            _rename(own, ring="buffer")
            if "stacks" not in own["buffer"]:
                own["buffer"]["stacks"] = _stacks(own["buffer"])
            if own.setdefault("hindsight", None) is not None:
                own["hindsight"].setdefault("compares_rewards", False)


_FROM_FORMAT_1: dict[str, Callable[[Tree, Read], None]] = {
    "policies": _policies,
    "pool": _pool,
    "evaluation": _evaluation,
    "training": _training,
    "replay": _replay,
}
