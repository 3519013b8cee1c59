import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import reinforge as rf
from tests.support import command, quick, replayed
from tests.toys import Anything, Counter

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("deploy")]


@pytest.fixture(scope="module")
def session(everything):
    rf.export(everything, everything / "actor.onnx")
    assert str(Path(rf.__file__).parent).encode() not in (everything / "actor.onnx").read_bytes()
    return onnxruntime.InferenceSession(everything / "actor.onnx")


def test_onnx_matches_the_actor(session, played):
    described = json.loads(session.get_modelmeta().custom_metadata_map["reinforge"])
    assert list(described["inputs"]) == [it.name for it in session.get_inputs()]
    assert "observation/critic" not in described["inputs"]
    assert described["outputs"]["action/pick"]["space"]["start"] == -1
    batch, inputs = len(played[0]), described["inputs"].items()
    state = {name: np.ones((batch, *it["shape"][1:]), it["dtype"]) for name, it in inputs if name.startswith("state/")}
    for rows in played:
        start, seen, reward, mask, action = zip(*rows, strict=True)
        feed = {f"observation/{key}": np.array([it[key] for it in seen]) for key in "az"}
        feed |= {"episode_start": np.array(start), "reward": np.float32(reward), "action_mask": np.array(mask)}
        outputs = dict(zip(described["outputs"], session.run(None, feed | state), strict=True))
        state = {name: outputs[f"next_{name}"] for name in state}
        assert outputs["action/pick"].tolist() == [it["pick"] for it in action]
        assert np.abs(outputs["action/push"] - [it["push"] for it in action]).max() <= 1e-5


def test_the_normaliser_and_the_bounds_are_inside_the_file():
    network = {"hidden": []}
    with rf.Trainer(
        quick(lambda: Counter(action_space=spaces.Box(10, 20, (1,))), network=network, run_dir="run")
    ) as trainer:
        policy = trainer.policies["default"]
        (moments,) = policy.connectors.connectors[0].moments
        for tensor, value in [(moments.mean, 10), (moments.variance, 4), (policy.head.output.weight.data, 0.1)]:
            tensor.fill_(value)
        trainer.save()
    assert command("export", "run", "actor.onnx", "--checkpoint", "0").returncode == 0
    (actions,) = onnxruntime.InferenceSession("actor.onnx").run(None, {"observation": np.float32([[10], [14]])})
    # 14 reaches the network as 2, which gives 0.2 of the way from the middle to the bound.
    assert actions.ravel() == pytest.approx([15, 16])


IMAGE_AND_BITS = spaces.Tuple([spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.MultiBinary(2)])
MIXED = spaces.Tuple(
    [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), rf.Simplex(3), spaces.Box(0, 9, (), np.int32)]
)


@pytest.mark.parametrize(
    "experiment",
    [
        quick(
            lambda: Anything(IMAGE_AND_BITS, MIXED, "observation"),
            network={"memory": "attention"},
            connectors=["frame_stack"],
            steps=32,
        ),
        replayed("classic/tictactoe-v3", "rainbow", steps=64),
        replayed("Pendulum-v1", "sac", steps=64),
    ],
    ids=["mixed", "rainbow", "sac"],
)
def test_other_policies_pass_the_check(experiment, caplog):
    rf.export(rf.train(experiment).path, "actor.onnx")
    assert ("sampled observations" if callable(experiment.env) else f"an episode of {experiment.env}") in caplog.text
    assert [it.name for it in Path().iterdir() if it.is_file()] == ["actor.onnx"]


class Shifty(torch.nn.Module):
    def forward(self, observation):
        return -observation if torch.compiler.is_exporting() else observation


def test_code_needs_trust_and_a_file_that_differs_is_not_written():
    run = rf.train(quick("Pendulum-v1", network={"encoder": Shifty}, steps=32))
    with pytest.raises(rf.CheckpointError, match="trust_code"):
        rf.export(run.path, "actor.onnx")
    with pytest.raises(rf.ReinforgeError, match="off the actor"):
        rf.export(run.path, "actor.onnx", trust_code=True)
    assert not Path("actor.onnx").exists()


def test_a_damaged_checkpoint_is_named():
    file = rf.train(quick(steps=32, run_dir="run")).path / "checkpoints/32/policies.safetensors"
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(rf.CheckpointError, match=str(file)):
        rf.export("run", "actor.onnx")
    assert str(file) in command("serve", "run").stderr
