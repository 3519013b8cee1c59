"""Checkpoints of format 1 are upgraded as they are read. `test_stored_runs.py` acts with them and resumes them."""

import shutil
from operator import setitem
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import reinforge as rf
from reinforge.data.replay.frames import FrameStore
from reinforge.storage.checkpoint import Checkpoint
from reinforge.storage.folder import RunFolder
from reinforge.storage.migrations import upgraded
from reinforge.training.callbacks import TargetReturn
from tests.games import OldNames
from tests.support import same_weights

FORMAT_1 = Path(__file__).parent / "stored/format-1"
RUNS = sorted(config.parent.name for config in FORMAT_1.glob("*/config.yaml"))
SECTIONS = "policies", "training", "pool", "replay"
UNKNOWN_IN_FORMAT_1 = "totals", "infos", "names", "returns", "scoring"


def latest(run):
    return RunFolder(run).checkpoint("latest")


def leaves(tree, path=()):
    """Returns each array and value of a section by its path, with arrays as their bytes."""
    if isinstance(tree, dict | list | tuple):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return {inner: leaf for key, value in items for inner, leaf in leaves(value, (*path, key)).items()}
    if isinstance(tree, np.ndarray) and tree.dtype.hasobject:
        return leaves(list(tree), path)
    return {path: np.asarray(tree).tobytes() if isinstance(tree, np.ndarray | torch.Tensor) else tree}


@pytest.mark.parametrize("name", RUNS)
def test_no_array_is_lost_and_no_file_changes(name):
    checkpoint = latest(FORMAT_1 / name)
    files = {file: file.read_bytes() for file in checkpoint.path.iterdir()}
    for section in filter(checkpoint.has, SECTIONS):
        stored, read = (
            leaves(tree).values() for tree in (checkpoint._read_as_stored(section), checkpoint.read(section))
        )
        assert {leaf for leaf in stored if isinstance(leaf, bytes)} <= set(read)
    assert {file: file.read_bytes() for file in checkpoint.path.iterdir()} == files


@pytest.mark.parametrize(
    "name", ["dqn-old-names", "dqn-self-play", "ppo-memory", "ppo-vector", "pqn-tensor", "sac-replay"]
)
def test_a_resumed_run_saves_the_very_state_that_was_upgraded(name):
    """This holds on any machine, since nothing is computed in between."""
    before = latest(FORMAT_1 / name)
    with rf.Trainer.resume(shutil.copytree(FORMAT_1 / name, "run")) as trainer:
        after = Checkpoint(trainer.save())
    for section in filter(before.has, SECTIONS):
        old, new = leaves(before.read(section)), leaves(after.read(section))
        changed = {path for path, leaf in old.items() if new.get(path, "absent") != leaf}
        changed -= {path for path in changed if old[path] is None and path[-1] in UNKNOWN_IN_FORMAT_1}
        # An optimiser that was stored with one count for all its parameters saves that count for each.
        for path in changed:
            assert path[-2] == "optimizers" and new[path] == old[path] * (len(new[path]) // len(old[path])), path


def test_policies_and_observations_keep_names_that_were_stored_keys():
    checkpoint = latest(FORMAT_1 / "dqn-old-names")
    training = checkpoint.read("training")
    (replays,) = checkpoint.read("replay")["learners"]
    (learners,) = training["learners"]
    for by_policy in (checkpoint.read("policies"), training["collector"]["router"]["players"], learners, replays):
        assert list(by_policy) == ["lanes", "tally"]
    observed = {f"observation/{key}" for key in OldNames.keys}
    assert observed <= replays["tally"]["buffer"]["columns"].keys()
    assert observed <= training["collector"]["env"]["envs"][0]["ready"][0].keys()
    assert "info/tally" in training["stats"]["recent"]


def edited_copy(name, edit):
    """Returns a copy of a stored run, still in format 1, after `edit` has changed its section `training`."""
    run = shutil.copytree(FORMAT_1 / name, "run")
    checkpoint = latest(Path(run))
    sections = {section: checkpoint._read_as_stored(section) for section in filter(checkpoint.has, SECTIONS)}
    edit(sections["training"])
    with mock.patch("reinforge.storage.checkpoint.FORMAT_VERSION", 1):
        Checkpoint.write(checkpoint.path, checkpoint.steps, sections)
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "lose",
    [lambda collector: collector.update(env=None), lambda collector: setitem(collector["env"]["workers"], 1, None)],
    ids=["within a rollout", "a failed worker"],
)
def test_a_run_whose_episodes_were_not_saved_resumes(lose):
    run = edited_copy("ppo-workers", lambda training: lose(training["collector"]))
    assert rf.resume(run, steps=128).metrics[-1]["steps"] == 128


def test_a_runner_that_was_down_has_kept_nothing_but_the_runs_attributes():
    def edit(training):
        training["collector"]["runners"][1] = None
        training["env_attributes"] = "level: 3"

    collector = latest(Path(edited_copy("dqn-ray", edit))).read("training")["collector"]
    assert collector["kept"] == [{"lasting": [{}], "newer": ["level"]}, {"lasting": [], "newer": ["level"]}]


def test_a_target_return_that_had_no_state_resumes():
    run = edited_copy("ppo-lstm", lambda training: training.update(callbacks=[["TargetReturn", {}]]))
    resumed = rf.resume(run, steps=128, callbacks=[{"name": "target_return", "value": 1e9}])
    assert resumed.metrics[-1]["steps"] == 128


def test_a_subclass_of_target_return_that_had_no_state_resumes():
    class Goal(TargetReturn):
        pass

    run = edited_copy("ppo-lstm", lambda training: training.update(callbacks=[[Goal.__qualname__, {}]]))
    assert rf.resume(run, steps=128, callbacks=[Goal(1e9)]).metrics[-1]["steps"] == 128


def replay_of_format_1(policy, columns):
    buffer = {"columns": columns, "capacity": 9, "written": 3, "open": []}
    sections = {"training": {"layout": {"learners": 0}}, "replay": {policy: {"ring": buffer, "sampler": {}}}}
    (learner,) = upgraded(1, "replay", sections.__getitem__)["learners"]
    return learner[policy]["buffer"]


@pytest.mark.parametrize("policy", ["learners", "ring", "buffer"])
def test_whole_stacks_of_frames_are_stored_frame_by_frame_whatever_the_policy_is_called(policy):
    frames = np.arange(4 * 16, dtype=np.float32).reshape(4, 16)
    stacks = np.stack([frames[:2], frames[1:3], frames[2:]])
    links = {"next": np.array([1, 2, -1]), "previous": np.array([-1, 0, 1])}
    buffer = replay_of_format_1(policy, links | {"observation": stacks, "observation/unstacked": stacks[::-1]})
    assert buffer["columns"].keys() == {"next", "previous", "observation/unstacked"}
    assert np.array_equal(buffer["stacks"]["observation"]["frames"], frames)
    store = FrameStore(stacks[:1], 9)
    store.load_state_dict(buffer["stacks"]["observation"])
    assert np.array_equal(store.take(np.arange(3)), stacks)


def test_critics_of_a_users_objective_are_not_taken_for_the_built_in_ones():
    def critic_of(objective):
        training = {"layout": {"learners": 0}, "updater": {"default": {"objective": objective}}}
        sections = {"training": training, "policies": {"default": {"weights": {}}}}
        return upgraded(1, "policies", sections.__getitem__)["default"]["critic"]

    critics = {"critics.networks.0.weight": torch.ones(1)}
    assert critic_of(critics) is None
    assert critic_of(critics | {"_extra_state": 3}) == {"kind": "action", "weights": critics}


@pytest.mark.parametrize("name", ["crossq-residual", "ppo-memory", "rainbow"])
def test_a_policy_of_built_in_parts_loads_without_trusting_code(name):
    assert same_weights(rf.load(FORMAT_1 / name), rf.Run(FORMAT_1 / name).policy())
