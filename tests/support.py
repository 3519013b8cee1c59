"""Short ways to build and look into the library's parts."""

import io
import logging
import os
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch

import reinforge as rf
from reinforge.cli import main
from reinforge.collect import PolicyPlayer, PolicyRouter, RolloutSettings, Runner
from reinforge.data.table import Table, link
from reinforge.envs import EnvSource
from reinforge.policy.exploration import Sample
from tests.toys import Anything

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "reinforge"]
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])}


def command(*words):
    """In this process, which saves importing PyTorch again."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    with ExitStack() as patches:
        patches.enter_context(redirect_stdout(out))
        patches.enter_context(redirect_stderr(err))
        for owner, name, value in [(sys, "argv", ["reinforge", *map(str, words)]), (sys, "path", list(sys.path))]:
            patches.enter_context(mock.patch.object(owner, name, value))
        for logger in (logging.getLogger(), logging.getLogger("reinforge")):
            patches.enter_context(mock.patch.object(logger, "handlers", []))
        try:
            main()
        except SystemExit as stop:
            code = stop.code
    return subprocess.CompletedProcess(words, code, out.getvalue(), err.getvalue())


def in_new_process(*words):
    return subprocess.run(
        [*COMMAND, *map(str, words)], capture_output=True, text=True, env=os.environ | ENVIRONMENT, timeout=300
    )


def quick(env="CartPole-v1", algorithm=None, **settings):
    """An experiment whose iterations take 32 steps."""
    small = {"rollout_length": 16, "minibatch_size": 16}
    if (algorithm or {}).get("name", "ppo") == "ppo":
        small["epochs"] = 2
    defaults = {"num_envs": 2, "steps": 320, "checkpoint_every": 10**6}
    return rf.Experiment(env=env, algorithm=small | (algorithm or {}), **defaults | settings)


def on_cue(env, **settings):
    """The settings with which PPO masters the cue task."""
    algorithm = {"rollout_length": 32, "minibatch_size": 64, "epochs": 10, "learning_rate": 3e-3}
    return rf.Experiment(env=env, algorithm=algorithm, **{"steps": 3000, "num_envs": 8} | settings)


def replayed(env="CartPole-v1", algorithm="dqn", network=None, **settings):
    """A small off-policy experiment, which updates from its third iteration of 16 steps."""
    algorithm = {"name": algorithm} if isinstance(algorithm, str) else algorithm
    small = {
        "rollout_length": 8,
        "minibatch_size": 16,
        "warmup_steps": 32,
        "steps_per_update": 8,
        "replay_capacity": 100,
    }
    defaults = {"num_envs": 2, "steps": 192, "checkpoint_every": 10**6, "network": {"hidden": [16]} | (network or {})}
    return rf.Experiment(env=env, algorithm=small | algorithm, **defaults | settings)


def stop_halfway(experiment):
    with rf.Trainer(experiment) as trainer:
        trainer.train(until=experiment.steps // 2)
    return trainer.run_dir


def descendants(pid=None):
    return [it for it in psutil.Process(pid).children(recursive=True) if is_alive(it)]


def survivors_of_sigkill(*words):
    """Kills a `train` command once it is training, and returns those of its processes that do not follow."""
    process = subprocess.Popen([*COMMAND, "train", *words, "--run-dir", "run"], env=os.environ | ENVIRONMENT)
    try:
        while process.poll() is None and not (Path("run/config.yaml").exists() and rf.Run("run").metrics):
            time.sleep(0.1)
        family = descendants(process.pid)
    finally:
        process.kill()
    assert len(family) >= 2
    deadline = time.monotonic() + 30
    while (alive := [it for it in family if is_alive(it)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    return alive


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def learner_of(trainer, name="default"):
    return trainer._loop.stages.updater.learners[name]


def runner_for(env, num_envs=1, seed=0, network=None, connectors=(), gamma=0.99, engine="eager", **env_args):
    adapter = EnvSource(env, env_args).open(num_envs, seed)
    experiment = rf.Experiment(env=env, network=network or {}, connectors=connectors)
    policy = rf.NetworkPolicy(
        experiment.algorithm.policy_spec(adapter.groups[0], experiment.network, experiment.connectors)
    )
    player = PolicyPlayer(policy, Sample(), seed, engine, RolloutSettings(gamma, num_envs))
    return Runner(adapter, PolicyRouter({"default": player}, lambda agent: "default"))


def policy_for(observations=None, actions=None, mask=None, connectors=(), algorithm=None, **network):
    env = Anything(observations, actions, mask)
    experiment = rf.Experiment(env="unused", network=network, connectors=connectors, algorithm=algorithm or "ppo")
    agent = EnvSource(lambda: env, {}).open(1, 0).groups[0]
    torch.manual_seed(0)
    return rf.NetworkPolicy(experiment.algorithm.policy_spec(agent, experiment.network, experiment.connectors))


def table_of(stream, **columns):
    columns = {name: np.array(column) for name, column in columns.items()}
    stream = np.array(stream)
    return Table({"stream": stream, "next": link(stream), "version": np.zeros_like(stream), **columns})


def transitions(table, column="observation"):
    """(value, reward, next value, terminated) of each trainable row, by stream and step."""
    rows = np.flatnonzero(table.trainable)
    rows = rows[np.lexsort((table["step"][rows], table["stream"][rows]))]
    following = table["next"][rows]
    found = table[column][rows], table["reward"][following], table[column][following], table["terminated"][following]
    return [tuple(value.item() for value in row) for row in zip(*found, strict=True)]


def weights(policy):
    return {name: value.clone() for name, value in policy.state_dict().items()}


def same_weights(first, second):
    first, second = (it if isinstance(it, dict) else it.state_dict() for it in (first, second))
    return first.keys() == second.keys() and all(torch.equal(value, second[name]) for name, value in first.items())


def watch_tables(trainer, look=lambda table, learner: None):
    """Lists each table that the trainer learns from, and calls `look` on it before the update."""
    seen = []
    for learner in trainer._loop.stages.updater.learners.values():

        def learn(table, progress, learner=learner, original=learner.learn):
            if table is not None:
                look(table, learner)
                seen.append(table)
            return original(table, progress)

        learner.learn = learn
    return seen


def log_ratios(table, learner):
    """Recomputed minus recorded log-probabilities, over the windows that a loss would see of the newest weights."""
    policy = learner.policy
    index, valid = table.partition(table.trainable, policy.window)
    columns = table.gather([*policy.input_names, *policy.head.by_leaf, "log_prob"], index.T)
    columns |= table.gather(policy.initial_memory(), index[:, 0])
    sequences = {name: torch.from_numpy(column) for name, column in columns.items()}
    with torch.no_grad():
        difference = policy(sequences, sequences)[0].log_prob(sequences) - sequences["log_prob"]
    return difference.numpy()[valid.T & (table["version"][index.T] == table["version"].max())]


def assert_recorded_log_probs_hold(experiment):
    """At the start of each of three updates, the probability ratio is 1."""
    found = []
    with rf.Trainer(experiment) as trainer:
        watch_tables(trainer, lambda table, learner: found.append(log_ratios(table, learner)))
        metrics = [trainer.iterate() for _ in range(3)]
    assert len(found) >= 3
    assert all(len(ratios) and np.abs(ratios).max() < 1e-4 for ratios in found)
    assert metrics[-1]["engine"] == ("eager" if experiment.engine == "eager" else "captured")
    return trainer
