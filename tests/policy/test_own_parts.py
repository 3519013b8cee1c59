import json
import sys
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from torch import nn

import reinforge as rf
from tests.support import policy_for, quick, same_weights
from tests.toys import Anything, Patience


class Wide(nn.Module):
    def __init__(self, space, width: int = 8):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(spaces.flatdim(space), width), nn.LayerNorm(width), nn.GELU())

    def forward(self, observation):
        return self.layers(observation)


@rf.register("encoder", "wide_by_name")
class RegisteredWide(Wide):
    pass


@pytest.mark.parametrize("name", [Wide, f"{__name__}:Wide", "wide_by_name"], ids=str)
@pytest.mark.slow
def test_an_own_encoder_is_the_whole_model_and_learns_captured(name):
    run = rf.train(Patience, network={"encoder": {"name": name, "width": 24}}, steps=12_000, engine="captured")
    assert run.evaluate(1).returns == [5]
    assert (run.experiment.network.hidden, run.policy().head.output.in_features) == ((), 24)


def test_loading_imports_nothing_that_a_checkpoint_names_unless_trusted(monkeypatch):
    Path("own_encoder.py").write_text("from torch import nn\nclass Mine(nn.Flatten): pass\n")
    monkeypatch.syspath_prepend(".")
    run = rf.train(quick(network={"encoder": "own_encoder:Mine"}, steps=32))
    del sys.modules["own_encoder"]
    with pytest.raises(rf.CheckpointError, match=r"own_encoder:Mine.*trust_code=True"):
        rf.load(run.path)
    assert "own_encoder" not in sys.modules
    assert type(rf.load(run.path, trust_code=True).body.encoder.custom).__name__ == "Mine"
    assert "own_encoder:Mine" in json.dumps(json.loads((run.path / "checkpoints/32/policies.json").read_text()))


def test_a_registered_part_needs_no_trust():
    run = rf.train(quick(network={"encoder": RegisteredWide}, steps=32))
    assert same_weights(rf.load(run.path), run.policy())
    with pytest.raises(rf.SettingsError, match="'lstm' is taken"):
        rf.register("memory", "lstm")(Wide)


def test_an_encoder_gets_the_observation_nested_as_in_the_env():
    seen = []

    class Nested(nn.Module):
        def forward(self, observation):
            seen.append(observation)
            return observation["tokens"]

    tokens = spaces.Box(0, 999, (2,), int)
    observations = spaces.Dict(tokens=tokens, pair=spaces.Tuple([spaces.Discrete(2, start=3), spaces.MultiBinary(1)]))
    experiment = quick(lambda: Anything(observations, mask="observation"), network={"encoder": Nested}, engine="eager")
    actor = rf.train(experiment, steps=32, connectors=["previous_action"]).policy().actor()
    actor.act({"observation": {"tokens": [7, 900], "pair": (4, [1])}, "action_mask": [1, 1, 0]})
    expected = {"tokens": torch.tensor([[7.0, 900]]), "pair": (torch.tensor([[0.0, 1]]), torch.ones(1, 1))}
    torch.testing.assert_close(seen[-1], expected)


class ThroughNumpy(nn.Module):
    def forward(self, observation):
        return torch.from_numpy(observation.numpy() * 2)


def test_an_encoder_that_goes_through_numpy_runs_eagerly(caplog):
    auto, eager = (rf.train(quick(network={"encoder": ThroughNumpy}, engine=it, steps=64)) for it in ("auto", "eager"))
    assert auto.metrics[-1]["engine"] == "eager"
    assert ".numpy()" in caplog.text
    assert same_weights(auto.policy(), eager.policy())
    with pytest.raises(rf.CaptureError, match="numpy"):
        rf.train(quick(network={"encoder": ThroughNumpy}, engine="captured"))


def normed(space):
    return nn.Sequential(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.1))


def test_batch_norm_counts_the_same_whether_captured_or_not():
    runs = [rf.train(quick(network={"encoder": normed}, engine=it, steps=64)) for it in ("eager", "captured")]
    eager, captured = (run.policy().body.encoder.custom[1] for run in runs)
    assert eager.num_batches_tracked == captured.num_batches_tracked == 8
    torch.testing.assert_close(eager.running_mean, captured.running_mean, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ({"name": Wide, "widht": 3}, r"encoder\.widht: .*'width'"),
        ({"name": Wide, "width": "many"}, r"encoder\.width: should be a valid integer"),
        ({"name": nn.Linear, "in_features": 5, "out_features": 2}, "failed on a batch of Box"),
        ({"name": nn.LSTM, "input_size": 3, "hidden_size": 2}, "should return one tensor"),
        (nn.Flatten(), r"a class \(not an instance\)"),
        ("nowhere:Encoder", "cannot import nowhere:Encoder"),
    ],
)
def test_an_encoder_that_cannot_work_is_refused(encoder, message):
    with pytest.raises(rf.SettingsError, match=message):
        policy_for(encoder=encoder)


def test_the_name_of_a_built_in_algorithm_is_taken():
    with pytest.raises(rf.SettingsError, match="the algorithm name 'pqn' is taken by reinforge"):

        @rf.register("algorithm", "pqn")
        class Own(rf.PPO):
            pass
