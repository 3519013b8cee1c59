"""A GPU computes what it should, eagerly and as CUDA graphs."""

import pytest
import torch

import reinforge as rf
from tests.own_parts import OwnLSTM
from tests.support import quick, replayed
from tests.tensor_toys import TensorRecall
from tests.toys import Recall, Spot

EXPERIMENTS = {
    "ppo": quick(Recall, network={"memory": "lstm", "window": 4}, steps=96),
    "pictures": quick(Spot, env_args={"shape": (36, 36, 3), "value": 255}, steps=96),
    "tensor env": quick(TensorRecall, steps=96),
    "rainbow": replayed(algorithm="rainbow", steps=96),
    "sac": replayed("Pendulum-v1", "sac", steps=96),
}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_graphs_train_as_eager_does(name, device):
    eager, captured = (rf.train(EXPERIMENTS[name], device=device, engine=it) for it in ("eager", "captured"))
    assert captured.metrics[-1]["engine"] == "captured"
    torch.testing.assert_close(captured.policy().state_dict(), eager.policy().state_dict(), atol=2e-3, rtol=0)


def test_a_users_recurrent_layer_learns_under_cudnn(device):
    runs = [
        rf.train(quick(algorithm={"learning_rate": rate}, network={"encoder": OwnLSTM}, device=device))
        for rate in (0, 1e-2)
    ]
    still, learned = (run.policy().body.encoder.custom.state_dict() for run in runs)
    assert not any(it.equal(learned[name]) for name, it in still.items())


def test_an_evaluation_that_seeds_pytorch_leaves_the_runs_generator(device):
    class Seeding(Recall):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                torch.manual_seed(seed)
            return super().reset(seed=seed)

    drawn = []

    class Draws(rf.Callback):
        def on_iteration(self, trainer, metrics):
            drawn.append(torch.rand((), device=device).item())

    rf.train(quick(Seeding, callbacks=[Draws()], evaluation={"every": 32, "episodes": 1}, steps=96, device=device))
    assert len(set(drawn)) == 3
