"""Every algorithm family trains on a simulated GPU, where a tensor on the wrong device is an error."""

import os

import pytest
import torch
from gymnasium import spaces
from torch import nn

import reinforge as rf
from examples.reinforce import Reinforce
from reinforge.algorithms.common.demonstrations import _joined
from reinforge.presets.dots_and_boxes import DotsAndBoxes
from reinforge.presets.envs import FlipBits
from tests.games import Chase, Signs
from tests.learner.test_losses import PredictNext
from tests.own_parts import OwnLSTM
from tests.simulated_gpu import simulated_gpu
from tests.support import quick, replayed, same_weights, stop_halfway, weights
from tests.toys import Anything, Recall, Spot

MEMORY = {"hidden": [8], "memory": "gru", "memory_size": 8, "window": 3}
CONNECTORS = ["previous_action", {"name": "frame_stack", "frames": 2}, "previous_reward"]
MIXED_ACTIONS = spaces.Dict(
    move=spaces.Box(-3, 3, (2,)),
    other=spaces.Tuple([spaces.MultiBinary(2), rf.Simplex((3,)), spaces.MultiDiscrete([2, 3])]),
)


def on_policy(env="CartPole-v1", algorithm=None, **settings):
    small = {"rollout_length": 4, "minibatch_size": 8} | ({} if "name" in (algorithm or {}) else {"epochs": 1})
    return quick(env, small | (algorithm or {}), **{"steps": 16} | settings)


def off_policy(env, name, network=None, **algorithm):
    algorithm |= {"name": name, "rollout_length": 4, "warmup_steps": 8, "minibatch_size": 6}
    return replayed(env, algorithm, network, steps=32)


def offline(env, name, **settings):
    algorithm = {"name": name, "minibatch_size": 96, "rollout_length": 2}
    return rf.Experiment(env=env, algorithm=algorithm, dataset="recorded", steps=4, **{"network": MEMORY} | settings)


EXPERIMENTS = {
    "ppo": on_policy(Recall, {"target_kl": 1}, network=MEMORY, connectors=CONNECTORS, evaluation={"episodes": 1}),
    "ppo on pictures": on_policy(Spot, env_args={"shape": (16, 16, 1)}),
    "ppo on mixed actions": on_policy(lambda: Anything(None, MIXED_ACTIONS), network=MEMORY | {"memory": "attention"}),
    "mappo": on_policy(Signs, {"central_critic": True}, network=MEMORY | {"memory": "lstm"}),
    "self-play": on_policy(Chase, policies={"*": {}}, self_play={"pool_size": 1}),
    "a2c with rnd": on_policy("Pendulum-v1", {"name": "a2c", "curiosity": "rnd"}),
    "impala with icm": on_policy(algorithm={"name": "impala", "curiosity": "icm"}),
    "appo": on_policy(algorithm={"name": "appo"}),
    "a user's own": rf.Experiment(env="CartPole-v1", algorithm=Reinforce(rollout_length=4), num_envs=2, steps=16),
    "dqn": off_policy(Recall, "dqn", MEMORY, burn_in=2),
    "rainbow": off_policy("CartPole-v1", "rainbow"),
    "sac": off_policy("Pendulum-v1", "sac", MEMORY, burn_in=2),
    "discrete sac": off_policy(Recall, "sac"),
    "crossq": off_policy("Pendulum-v1", "crossq", {"body": "residual"}, optimizer="rmsprop"),
    "dqn with her": off_policy(FlipBits, "dqn", {"norm": "rms"}, her=True, optimizer="adamw"),
    "pqn": on_policy(algorithm={"name": "pqn", "optimizer": "sgd", "losses": PredictNext}),
    "tqc": off_policy("Pendulum-v1", "tqc"),
    "td3": off_policy("Pendulum-v1", "td3"),
    "qmix": off_policy(Signs, "qmix"),
    "dreamer": rf.Experiment(
        env=Recall,
        algorithm=rf.Dreamer(minibatch_size=8, sequence_length=2, imagined_starts=2, horizon=2, warmup_steps=0),
        num_envs=1,
        steps=16,
    ),
    "alphazero": rf.Experiment(
        env=DotsAndBoxes,
        algorithm=rf.AlphaZero(simulations=2, rollout_length=4, minibatch_size=8, steps_per_update=4),
        network={"encoder": {"name": "board", "channels": 4, "blocks": 1}},
        num_envs=2,
        steps=32,
    ),
    "bc": offline(Recall, "bc", connectors=CONNECTORS),
    "marwil": offline(Recall, "marwil"),
    "iql": offline(Recall, "iql"),
    "cql": offline("Pendulum-v1", "cql"),
    "gail": on_policy(algorithm={"name": "gail"}, dataset="recorded"),
}


def on_gpu(experiment, engine="auto"):
    return experiment.model_copy(update={"device": "cuda", "engine": engine})


@pytest.mark.parametrize("name", EXPERIMENTS)
@pytest.mark.slow
def test_a_run_trains_as_graphs_resumes_and_loads_on_the_cpu(name):
    experiment = EXPERIMENTS[name]
    if experiment.dataset:
        rf.train(on_policy(experiment.env)).record("recorded", 2, explore=True)
    with simulated_gpu():
        folder = stop_halfway(on_gpu(experiment, "captured"))
        halfway = rf.Run(folder).policy()
        run = rf.resume(folder, env=experiment.env)
    assert run.metrics[-1]["engine"] == "captured"
    assert not same_weights(halfway, run.policy())


def test_demonstrations_join_a_minibatch_of_shorter_sets():
    own, shown = torch.ones(1, 1, 1, 2), torch.full((1, 1, 2, 3), 2)
    assert _joined(own, shown)[0, 0].tolist() == [[1, 1, 0], [2, 2, 2], [2, 2, 2]]
    assert _joined(shown, own)[0, 0].tolist() == [[2, 2, 2], [2, 2, 2], [1, 1, 0]]


def test_an_actor_acts_in_and_out_of_inference_mode():
    policy = rf.train(on_policy()).policy()
    expected = policy.actor().act([0, 0, 1, 1])
    with simulated_gpu():
        actor = policy.to("cuda").actor()
        with torch.inference_mode():
            assert actor.act([0, 0, 1, 1]) == expected
        assert actor.act([0, 0, 1, 1]) == expected


def test_the_simulation_refuses_what_cuda_refuses():
    with simulated_gpu():
        there = torch.ones(2).to("cuda")
        assert (there * torch.tensor(2)).device.type == "cuda"
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(2)
        with pytest.raises(TypeError, match="NumPy"):
            there.numpy()


def test_a_gpu_is_taken_for_pictures_and_runs_graphs(caplog):
    with simulated_gpu(), rf.Trainer(EXPERIMENTS["ppo on pictures"]) as trainer:
        assert (trainer.policies["default"].device.type, trainer.iterate()["engine"]) == ("cuda", "captured")
    assert "eager" not in caplog.text


@pytest.mark.slow
def test_a_recurrent_layer_learns_although_cudnn_moves_its_weights():
    with simulated_gpu(), rf.Trainer(on_gpu(on_policy(network={"encoder": OwnLSTM}))) as trainer:
        policy = trainer.policies["default"]
        before = weights(policy.body.encoder.custom)
        trainer.train()
        assert not any(it.equal(before[name]) for name, it in policy.body.encoder.custom.state_dict().items())
        assert policy.actor().act([0, 0, 0, 0]) in (0, 1)


class Calls(nn.Module):
    def __init__(self, what: str):
        super().__init__()
        self.what = what

    def forward(self, x):
        return UNFIT_FOR_GRAPHS[self.what](x)


SCALE = torch.tensor(1.0)
UNFIT_FOR_GRAPHS = {
    "a tensor on the host": lambda x: x * SCALE,
    "boolean mask": lambda x: x - x[x > 0].sum(),
    "depends on the data": lambda x: x - x.nonzero().sum(),
    "reads a tensor's value": lambda x: x * x.sum().item(),
    "between the host and the GPU": lambda x: x * torch.tensor([1, 2, 3, 4]),
}


@pytest.mark.parametrize("cause", UNFIT_FOR_GRAPHS)
@pytest.mark.slow
def test_what_waits_for_the_gpu_is_refused_before_any_capture(cause):
    experiment = on_policy(network={"encoder": {"name": Calls, "what": cause}})
    with simulated_gpu():
        assert rf.train(on_gpu(experiment)).metrics[-1]["engine"] == "eager"
        with pytest.raises(rf.CaptureError, match=cause):
            rf.train(on_gpu(experiment, "captured"))


@pytest.mark.slow
def test_keras_stays_on_the_device_of_the_run():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    import keras

    def encoder(space):
        with keras.device("cpu"):
            return keras.Sequential([keras.Input(space.shape), keras.layers.Dense(4)])

    # Any device other than the CPU will do as the one that Keras prefers.
    with keras.device("meta"):
        run = rf.train(on_policy(network={"encoder": encoder}, device="cpu", engine="captured"))
        assert run.policy().actor().act([0, 0, 0, 0]) in (0, 1)
