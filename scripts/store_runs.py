"""Stores a tiny run of each named kind, or of all, in `tests/storage/stored/`. What is there is never written again."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

import reinforge as rf
from reinforge.core.arguments import map_leaves
from reinforge.storage.checkpoint import FORMAT_VERSION, Checkpoint
from reinforge.storage.folder import RunFolder
from tests.language_toys import tiny_model

STORED = Path(__file__).resolve().parent.parent / f"tests/storage/stored/format-{FORMAT_VERSION}"
ON_POLICY = {"rollout_length": 8, "minibatch_size": 16, "epochs": 1, "learning_rate": 0.01}
OFF_POLICY = {
    "rollout_length": 8,
    "minibatch_size": 8,
    "warmup_steps": 16,
    "steps_per_update": 8,
    "replay_capacity": 99,
}
ITEMS = {"item_size": 8, "item_layers": 1}
COMMIT = "0" * 40
# These have megabytes of weights even at their smallest size, so their checkpoints are stored as an archive.
LARGE = {"dreamer"}
PERIOD = 97


def toy(kind, observation, action):
    return {"env": f"tests.combinations.{kind}", "env_args": {"observation": observation, "action": action}}


def language(algorithm, **model):
    network = {"language_model": {"name": "stored/tiny", "max_new_tokens": 3, **model}}
    return {"env": "tests.language_toys:Chatter", "algorithm": algorithm, "network": network, "num_envs": 4}


KINDS = {
    "auto-wrapped": {
        "env": "CartPole-v1",
        "wrappers": [{"name": "TimeLimit", "max_episode_steps": 20}],
        "algorithm": {"name": "auto", "rollout_length": 8},
    },
    "alphazero-board": {
        "env": "open_spiel:tic_tac_toe",
        "algorithm": {"name": "alphazero", "rollout_length": 8, "minibatch_size": 8, "simulations": 4},
        "network": {"encoder": {"name": "board", "channels": 4, "blocks": 1}},
    },
    "bc-words": {"dataset": {"path": "log.csv"}, "algorithm": {"name": "bc", "rollout_length": 8}, "num_envs": None},
    "crossq-residual": toy("envs:Single", "box", "box")
    | {
        "algorithm": OFF_POLICY | {"name": "crossq", "atoms": 5, "value_limit": 1000},
        "network": {"body": "residual", "hidden": [4]},
    },
    "dagger": toy("envs:Single", "box", "masked")
    | {
        "algorithm": {"name": "dagger", "rollout_length": 8, "minibatch_size": 8, "steps_per_update": 8},
        "teacher": "tests.combinations.envs:first_legal",
    },
    "dqn-old-names": {
        "env": "tests.games:OldNames",
        "algorithm": OFF_POLICY | {"name": "dqn"},
        "policies": {"lanes": {"agents": "lanes"}, "tally": {"agents": "tally"}},
    },
    "dqn-ray": toy("envs:Parallel", "box", "discrete")
    | {"algorithm": OFF_POLICY | {"name": "dqn"}, "cluster": {"address": "local", "runners": 2, "learners": 2}},
    "dqn-dueling-noisy": toy("envs:Single", "box", "discrete")
    | {"algorithm": OFF_POLICY | {"name": "dqn", "dueling": True, "noisy": True}},
    "dreamer": toy("envs:Single", "box", "masked")
    | {"algorithm": OFF_POLICY | {"name": "dreamer", "sequence_length": 4, "imagined_starts": 2}, "network": {}},
    "ppo-workers": toy("envs:Single", "box", "box")
    | {"algorithm": ON_POLICY, "workers": 2, "network": {"hidden": [8], "memory": "gru"}},
    "ppo-self-play-workers": toy("envs:in_turns", "box", "masked")
    | {"algorithm": ON_POLICY, "workers": 2, "self_play": True},
    "ppo-policy-copies": toy("envs:Single", "box", "discrete")
    | {
        "algorithm": ON_POLICY | {"losses": ["tests.own_parts:WithCopies"], "normalize_observations": False},
        "connectors": ["reinforge.policy.normalization:Normalize"],
    },
    "ppo-guided": {
        "env": "reinforge.presets.plant:Site",
        "algorithm": ON_POLICY,
        "baseline": "reinforge.presets.plant:rule",
        "teacher": "reinforge.presets.plant:rule",
        "constraints": {"overload": 1000},
        "evaluation": {"episodes": 2, "every": 32},
    },
    "ppo-vector": toy("envs:Vector", "box", "discrete") | {"algorithm": ON_POLICY},
    "ppo-vmas": {"env": "vmas:balance", "env_args": {"max_steps": 5, "n_agents": 2}, "algorithm": ON_POLICY},
    "dqn-her": {
        "env": "reinforge.presets.envs:FlipBits",
        "env_args": {"bits": 3},
        "algorithm": OFF_POLICY | {"name": "dqn", "her": True, "optimizer": "RAdam"},
    },
    "grpo-lora": language({"name": "grpo", "group_size": 2}, lora_rank=2),
    "grpo-prompts": language({"name": "grpo", "group_size": 2}, lora_rank=2, top_p=0.9)
    | {"env": "tests.language_toys:stored_prompts"},
    "mat": toy("envs:Parallel", "box", "masked") | {"algorithm": ON_POLICY | {"name": "mat"}},
    "ppo-graph-autoregressive": toy("envs:Single", "graph", "mixed")
    | {"algorithm": ON_POLICY, "network": ITEMS | {"hidden": [8], "autoregressive": True}},
    "ppo-language": language({"name": "ppo"}),
    "ppo-pointers": {
        "env": "reinforge.presets.envs:Tour",
        "algorithm": ON_POLICY | {"shared_critic": True},
        "network": ITEMS | {"hidden": [8], "pointers": {"action": "observation"}},
    },
    "ppo-text": toy("envs:Single", "text", "multi") | {"algorithm": ON_POLICY, "network": ITEMS | {"hidden": [8]}},
    "pqn-tensor": toy("tensor_env:OnTensors", "nested", "discrete") | {"algorithm": ON_POLICY | {"name": "pqn"}},
}


def make_compressible(folder):
    """Lets each large tensor of the checkpoint repeat its first values. Names, shapes and types stay as they are."""

    def periodic(value):
        if isinstance(value, torch.Tensor) and value.numel() > 10 * PERIOD:
            return value.flatten()[torch.arange(value.numel()) % PERIOD].view(value.shape)
        return value

    checkpoint = RunFolder(folder).checkpoint("latest")
    sections = {name: map_leaves(periodic, checkpoint.read(name)) for name in ("policies", "training", "replay")}
    Checkpoint.write(checkpoint.path, checkpoint.steps, sections)


def store(name, settings):
    small = {"steps": 64, "num_envs": 2, "network": {"hidden": [8]}, "checkpoint_every": 10**6}
    run = rf.train(**small | settings, run_dir=name)
    if name in LARGE:
        make_compressible(run.path)
    # The run must find its files wherever the test copies them.
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    if run.experiment.env:
        expected = {"returns": list(run.evaluate(2, seed=0).returns)}
    else:
        observations = [[level, day] for level in (0, 4) for day in ("Mon", "Sun")]
        expected = {"observations": observations, "actions": list(map(run.policy().actor().act, observations))}
    shutil.copytree(run.path, STORED / name, ignore=shutil.ignore_patterns("events.*", ".lock"))
    if name in LARGE:
        shutil.make_archive(STORED / name / "checkpoints", "xztar", run.path / "checkpoints")
        shutil.rmtree(STORED / name / "checkpoints")
    before = run.metrics
    row = rf.resume(run.path, steps=2 * before[-1]["steps"]).metrics[len(before)]
    expected["next_row"] = {key: row[key] for key in ("steps", "episodes", "loss", "critic_loss") if key in row}
    (STORED / name / "expected.json").write_text(json.dumps(expected) + "\n")


def store_inputs(folder):
    """Writes the files that the runs read: a log with words, and a model as the hub's cache holds it."""
    rows = [
        f"{it // 4},{it % 5},{('Mon', 'Sun')[it % 2]},{('idle', 'heat')[it % 5 < 2]},1,{it % 4 == 3}"
        for it in range(40)
    ]
    model = folder / "hub/models--stored--tiny"
    (model / "refs").mkdir(parents=True)
    (model / "refs/main").write_text(COMMIT)
    tiny_model(model / "snapshots" / COMMIT, hidden_size=8, intermediate_size=8, head_dim=4)
    (folder / "log.csv").write_text("\n".join(["episode,obs_level,obs_day,action,reward,terminated", *rows, ""]))


def main(names):
    os.environ |= {"HF_HUB_CACHE": str(STORED / "inputs/hub"), "HF_HUB_OFFLINE": "1"}
    if not (STORED / "inputs/hub").exists():
        store_inputs(STORED / "inputs")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        shutil.copy(STORED / "inputs/log.csv", ".")
        for name in names or KINDS:
            if not (STORED / name).exists():
                store(name, KINDS[name])


if __name__ == "__main__":
    main(sys.argv[1:])
