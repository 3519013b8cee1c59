import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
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
    assert described["wrappers"] == []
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


def test_a_file_can_have_a_fixed_batch_and_only_float32(everything, played):
    batch = len(played[0])
    assert command("export", everything, "actor.onnx", "--batch", batch, "--float32").returncode == 0
    graph = onnx.shape_inference.infer_shapes(onnx.load("actor.onnx")).graph
    assert onnx.TensorProto.DOUBLE not in {it.type.tensor_type.elem_type for it in graph.value_info}
    session = onnxruntime.InferenceSession("actor.onnx")
    ends = [*session.get_inputs(), *session.get_outputs()]
    assert {(it.type, it.shape[0]) for it in ends} == {("tensor(float)", batch)}
    state = {it.name: np.ones(it.shape) for it in ends if it.name.startswith("state/")}
    for rows in played:
        start, seen, reward, mask, action = zip(*rows, strict=True)
        feed = {f"observation/{key}": [it[key] for it in seen] for key in "az"}
        feed |= {"episode_start": start, "reward": reward, "action_mask": mask}
        pick, push, *following = session.run(None, {name: np.float32(it) for name, it in (feed | state).items()})
        state = dict(zip(state, following, strict=True))
        assert pick.tolist() == [it["pick"] for it in action]
        assert np.abs(push - [it["push"] for it in action]).max() <= 1e-5


@pytest.mark.parametrize(
    ("file", "batch", "words"),
    [("a.onnx", 0, "at least 1"), ("a.onnx", 1.5, "whole"), ("a.c", 2, "only to ONNX"), ("a.cpp", None, "a.c")],
)
def test_a_bad_request_is_refused(everything, file, batch, words):
    with pytest.raises(rf.SettingsError, match=words):
        rf.export(everything, file, batch=batch)
    assert not list(Path().iterdir())


def clipped_pendulum():
    return gym.wrappers.ClipAction(gym.make("Pendulum-v1", max_episode_steps=5))


def test_an_export_names_the_wrappers_that_it_lacks(caplog):
    run = rf.train(quick(clipped_pendulum, wrappers=[{"name": "FrameStackObservation", "stack_size": 2}], steps=32))
    named = "FrameStackObservation(stack_size=2)"
    rf.export(run, "actor.onnx", trust_code=True)
    metadata = onnxruntime.InferenceSession("actor.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["reinforge"])["wrappers"] == ["ClipAction", named]
    assert f"actions: ClipAction, {named}." in caplog.text
    # Without trust the env is not made, and only the settings tell.
    rf.export(run.path / "checkpoints/32", "policy.c")
    assert f"actions:\n * - {named}\n */" in Path("policy.h").read_text()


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


def test_frames_of_any_dtype_are_stacked():
    frames = {"board": np.array([True, False]), "depth": np.uint16([60_000, 1]), "level": np.int16([-300, 300])}
    seen = spaces.Dict({key: spaces.Box(int(it.min()), int(it.max()), (2,), it.dtype) for key, it in frames.items()})
    connectors = [{"name": "frame_stack", "frames": 2}]
    rf.export(rf.train(quick(lambda: Anything(seen), connectors=connectors, steps=32, engine="eager")), "actor.onnx")
    session = onnxruntime.InferenceSession("actor.onnx")
    feed = {"episode_start": np.array([False]), "state/connector/0/started": np.array([True])}
    for key, frame in frames.items():
        feed[f"observation/{key}"] = frame[None, ::-1].copy()
        feed[f"state/connector/0/observation/{key}"] = np.array([[frame, frame]])
    for key, frame in frames.items():
        (stack,) = session.run([f"next_state/connector/0/observation/{key}"], feed)
        assert stack.dtype == frame.dtype
        assert stack.tolist() == [[frame.tolist(), frame[::-1].tolist()]]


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


PRECISE = torch.ones(3, dtype=torch.float64) / 3


class Precise(torch.nn.Module):
    def forward(self, observation):
        return (observation * PRECISE).float()


def test_float64_that_cannot_be_taken_out_is_refused():
    run = rf.train(quick("Pendulum-v1", network={"encoder": Precise}, steps=32))
    with pytest.raises(rf.ReinforgeError, match="with only float32"):
        rf.export(run, "actor.onnx", trust_code=True, float32=True)
    assert not Path("actor.onnx").exists()


def test_a_teams_batch_is_its_members():
    run = rf.train(quick("mpe/simple_spread-v4", {"name": "mat"}, steps=32, engine="eager"))
    with pytest.raises(rf.SettingsError, match="each of its 3 members"):
        rf.export(run, "actor.onnx", batch=1)
