"""Runs and datasets that an earlier release stored. They are never written again: a new format gets new ones."""

import hashlib
import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from llvmlite import __version__ as llvmlite_version
from llvmlite import binding

import reinforge as rf
from reinforge.collect import Runner
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.seeding import derive_seed
from reinforge.storage.checkpoint import FORMAT_VERSION
from reinforge.storage.loading import load_all
from reinforge.training.evaluation import EvaluationConfig

STORED = Path(__file__).parent / "stored"
RUNS = sorted(STORED.glob("format-*/*/config.yaml"))


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def machine():
    """All that decides how numbers are rounded."""
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    return digest(processor, str(torch.__version__), np.__version__, llvmlite_version, torch.get_num_threads())


def digest_of_weights(run):
    return digest([it.numpy().tobytes() for it in run.policy().state_dict().values()])


def digest_of_all_weights(run):
    policies = load_all(run.path).values()
    return digest([weights.numpy().tobytes() for policy in policies for weights in policy.state_dict().values()])


def returns_in_stored_episodes(run):
    """Plays the two episodes whose returns were stored, which were seeded as those of training are."""
    config = EvaluationConfig.of(run.experiment, run.experiment.settings_to_play(2, explore=False))
    seed = derive_seed(0, "evaluation")
    with GlobalRandomness(seed), closing(config.host.source.open(min(config.host.most_envs, 2), seed)) as env:
        runner = Runner(env, config.router(env.info, load_all(run.path, frozen=True), seed))
        return [sum(episode.returns.values()) for episode in runner.play(2)]


def test_this_format_has_stored_runs():
    assert len(list(STORED.glob(f"format-{FORMAT_VERSION}/*/config.yaml"))) >= 3


def has_language_model(folder):
    return "stored/tiny" in (folder / "config.yaml").read_text()


@pytest.mark.parametrize(
    "folder",
    [
        pytest.param(it.parent, marks=[pytest.mark.xdist_group("language")] * has_language_model(it.parent))
        for it in RUNS
    ],
    ids=lambda it: f"{it.parent.name}/{it.name}",
)
@pytest.mark.slow
def test_a_stored_run_acts_as_it_did_and_resumes(folder, caplog, monkeypatch):
    shutil.copy(folder.parent / "inputs/log.csv", ".")
    if has_language_model(folder):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder.parent / "inputs/hub"))
    expected, run = json.loads((folder / "expected.json").read_text()), rf.Run(shutil.copytree(folder, "run"))
    actor = run.policy(min(load_all(run.path))).actor()
    for observation, action in zip(expected.get("observations", []), expected.get("actions", []), strict=True):
        assert actor.act(observation) == pytest.approx(np.array(action), abs=1e-5)
    if "actions" not in expected:
        is_numbered = folder.parent.name != "format-1"
        returns = run.evaluate(2, seed=0).returns if is_numbered else returns_in_stored_episodes(run)
        assert returns == pytest.approx(expected["returns"], rel=1e-4)
    before = run.metrics
    after = rf.resume(run.path, steps=2 * before[-1]["steps"]).metrics
    assert after[: len(before)] == before
    # Processors round differently, so the same steps give nearly the same figures.
    assert {name: after[len(before)][name] for name in expected["next_row"]} == pytest.approx(
        expected["next_row"], rel=1e-2, abs=1e-4
    )
    # For a machine that rounds as one of those did on which the code of this format resumed the run.
    record = folder.parent / "resumed_weights.json"
    digests = json.loads(record.read_text()).get(machine()) if record.exists() else None
    assert digests is None or digest_of_all_weights(run) == digests[folder.name]
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    # VMAS cannot save the episodes in progress.
    assert len(warnings) == ("vmas" in folder.name), warnings
    assert not run.experiment.env or len(run.evaluate(1).returns) == 1


@pytest.mark.parametrize("name", ["dqn-prioritized", "ppo-lstm", "ppo-self-play"])
def test_a_stored_run_resumes_to_the_same_bits(name):
    folder = shutil.copytree(STORED / "format-1" / name, Path("run"))
    expected = json.loads((folder / "expected.json").read_text())["resumed_weights_by_machine"]
    if machine() not in expected:
        pytest.skip("this machine rounds differently from those whose weights are stored")
    assert digest_of_weights(rf.resume(folder, steps=2 * rf.Run(folder).metrics[-1]["steps"])) == expected[machine()]


@pytest.mark.parametrize("folder", sorted(STORED.glob("format-*/dataset-v0")), ids=lambda it: it.parent.name)
def test_a_stored_dataset_trains(folder):
    assert rf.train("Pendulum-v1", "bc", dataset=folder, steps=2).metrics[-1]["updates"] == 2
