"""Absurd sizes are refused at once, by the setting's name and the limit."""

import sys
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import torch

import reinforge as rf
from reinforge.core import limits, machine
from reinforge.storage.yaml_form import parse_yaml
from tests.support import ROOT, command, quick

ALIASES = "".join(f"  a{it}: &a{it} [{', '.join([f'*a{it - 1}' if it else '0'] * 9)}]\n" for it in range(10))
MERGES = "  a0: &a0 {x: 1}\n" + "".join(f"  a{it + 1}: &a{it + 1} {{<<: [*a{it}, *a{it}]}}\n" for it in range(40))


@pytest.fixture
def refusal(monkeypatch):
    """Runs a command as on a machine with 16 GiB. One that tries to take more than 1 GiB fails instead."""
    if sys.platform != "linux":
        pytest.skip("only Linux limits a process's address space")
    import resource

    monkeypatch.setattr(machine, "machine_memory", lambda: 16 * 2**30)

    def run(*words):
        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, before[1]))
        try:
            done = command(*words)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)
        assert (done.returncode, "Traceback" in done.stderr, "limit" in done.stderr) == (2, False, True), done.stderr
        assert not Path("runs").exists()
        return done.stderr

    return run


@pytest.mark.parametrize(
    "words",
    [
        *(f"{it}=1e9" for it in ("num_envs", "workers", "cluster.runners", "cluster.learners")),
        "num_envs=5e6",
        "self_play.pool_size=1e9",
        "workers=5000",
        "cluster.runners=1000",
        "cluster.address=local evaluation.runners=1e9",
        "cluster.runners=1 cluster.asynchronous=true cluster.queue=1e9",
        "network.hidden=[1e9]",
        "network.hidden=[1e5,1e5]",
        "algorithm.rollout_length=1e9",
        f"algorithm.rollout_length={10**400}",
        "algorithm.curiosity=rnd algorithm.curiosity.features=1e9",
        *(f"network.memory=lstm network.{it}=1e9" for it in ("memory_size", "memory_layers", "window")),
        "network.memory=attention network.memory.span=1e9",
        *(f"algorithm=dqn algorithm.{it}=1e9" for it in ("minibatch_size", "n_step", "quantiles")),
        "algorithm=dqn network.memory=gru algorithm.burn_in=1e9",
        "algorithm=sac algorithm.critics=1e9",
    ],
    ids=lambda it: it[-50:],
)
def test_a_setting_that_cannot_fit_is_named(words, refusal):
    assert words.split()[-1].partition("=")[0] in refusal("train", "CartPole-v1", *words.split())


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["train", "CartPole-v1", "connectors=[{name: frame_stack, frames: 1e9}]"], "connectors.frames"),
        (["train", "CartPole-v1", "policies.default.network.hidden=[1e9]"], "policies.default.network.hidden"),
        (["train", "CartPole-v1", "network.hidden=" + "[" * 5000], "network.hidden"),
        (["train", "CartPole-v1", "env_args" + ".a" * 5000 + "=1"], "env_args"),
        (["train", "tests.games:Turns", "network.hidden=[512,512]", "self_play.pool_size=1e5"], "pool_size"),
        (["check", "CartPole-v1", "num_envs=1e9"], "num_envs"),
        (["sweep", "CartPole-v1", "--out", "runs", "--seeds", 10**9], "--seeds"),
        (["sweep", "CartPole-v1", "--out", "runs", *(f"--grid=env_args.a{it}=[0,1]" for it in range(40))], "--grid"),
    ],
)
def test_other_absurd_commands(words, named, refusal):
    assert named in refusal(*words)


@pytest.mark.parametrize(
    "text",
    [ALIASES, MERGES, "  a: &a [*a]", "  a: " + "[" * 5000 + "]" * 5000, "  " + "- " * 5000 + "0"],
    ids=["aliases", "merges", "its own alias", "brackets", "dashes"],
)
def test_absurd_yaml(text, refusal):
    Path("e.yaml").write_text(f"env: CartPole-v1\nenv_args:\n{text}")
    assert ", in env_args: " in refusal("train", "e.yaml")


def test_a_huge_file_is_not_read(refusal):
    with Path("e.yaml").open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    assert "e.yaml" in refusal("train", "e.yaml")


@pytest.mark.parametrize("allocate", [lambda: bytes(2**60), lambda: torch.empty(2**58)], ids=["Python", "PyTorch"])
def test_memory_that_runs_out_all_the_same_gives_no_traceback(allocate, monkeypatch):
    monkeypatch.setattr("reinforge.api.train", lambda _: allocate())
    done = command("train", "CartPole-v1")
    assert (done.returncode, done.stderr[:20]) == (1, "error: out of memory")


def test_a_list_that_holds_itself():
    (endless := []).append(endless)
    with pytest.raises(rf.SettingsError, match="env_args: is nested deeper"):
        rf.Experiment(env="CartPole-v1", env_args={"a": endless})


def test_heavy_envs_are_refused_after_a_few_of_them(monkeypatch):
    made = []

    def heavy():
        made.append(b"x" * 2**25)
        return gym.make("CartPole-v1")

    monkeypatch.setattr(machine, "machine_memory", lambda: 16 * 2**30)
    with pytest.raises(rf.SettingsError, match="num_envs: 1,000 envs would take"):
        rf.Trainer(quick(heavy, num_envs=1000))
    assert len(made) <= 16


def test_what_is_large_but_sound_still_runs():
    deep = parse_yaml("[" * (limits.NESTING - 2) + "]" * (limits.NESTING - 2), "the test")
    shared = parse_yaml("{a: &row [1, 2], b: *row}", "the test")
    settings = {"env_args": {"deep": deep, **shared}, "steps": 32, "engine": "eager", "keep_checkpoints": 10**9}
    # PPO takes this size of minibatch as the whole rollout.
    run = rf.train(quick(lambda **_: gym.make("CartPole-v1"), {"minibatch_size": 10**12}, **settings))
    assert run.experiment.env_args == {"deep": deep, "a": [1, 2], "b": [1, 2]}


def test_the_manual_states_each_limit():
    rows = (ROOT / "docs/limits.md").read_text(encoding="utf-8").splitlines()
    stated = {f"`{name}`": limit for name, limit in limits.SETTINGS.items()}
    stated |= {"Nesting": limits.NESTING, "aliases": limits.ALIASED_VALUES, "sweep": limits.SWEEP_RUNS}
    for name, limit in (stated | {"YAML file": limits.FILE_BYTES >> 20}).items():
        assert any(name in row and f"| {limit:,} " in row for row in rows), name
