"""Runs and datasets that an earlier release stored. They are never written again: a new format gets new ones."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import reinforge as rf
from reinforge.collect import Runner
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.seeding import derive_seed
from reinforge.storage.checkpoint import FORMAT_VERSION
from reinforge.storage.loading import load_all
from reinforge.training.evaluation_config import EvaluationConfig

STORED = Path(__file__).parent / "stored"
RUNS = sorted(STORED.glob("format-*/*/config.yaml"))


def checksums(run):
    """Returns a weighted sum of each tensor of the run's policies, which rounding hardly changes."""
    tensors = [tensor for policy in load_all(run.path).values() for tensor in policy.state_dict().values()]
    return [float(tensor.double().flatten().numpy() @ np.cos(np.arange(tensor.numel()))) for tensor in tensors]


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
    for archive in folder.glob("checkpoints.tar.xz"):
        shutil.unpack_archive(archive, run.path / "checkpoints", filter="data")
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
    # Where the code of this format got to. Adam turns rounding into steps if a gradient is 0, and those have None.
    record = folder.parent / "resumed_weights.json"
    if record.exists():
        for found, stored in zip(checksums(run), json.loads(record.read_text())[folder.name], strict=True):
            assert stored is None or found == pytest.approx(stored, rel=1e-5, abs=5e-5)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    # VMAS cannot save the episodes in progress.
    assert len(warnings) == ("vmas" in folder.name), warnings
    assert not run.experiment.env or len(run.evaluate(1).returns) == 1


@pytest.mark.parametrize("folder", sorted(STORED.glob("format-*/dataset-v0")), ids=lambda it: it.parent.name)
def test_a_stored_dataset_trains(folder):
    assert rf.train("Pendulum-v1", "bc", dataset=folder, steps=2).metrics[-1]["updates"] == 2
