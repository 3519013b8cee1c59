"""A GPU computes what it should, eagerly and as CUDA graphs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import reinforge as rf
from reinforge.capture import CapturedFunction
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


class Does(nn.Module):
    """A layer with one habit of users' code."""

    def __init__(self, habit: str):
        super().__init__()
        self.habit = habit
        self.layer = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.gru = nn.GRU(1, 4)

    def forward(self, x):
        return HABITS[self.habit](self, self.layer(x))


CAPTURED = {
    "dropout": lambda own, x: functional.dropout(x, 0.5, own.training),
    "checkpoint": lambda own, x: checkpoint(functional.dropout, x, 0.5, own.training, use_reentrant=False),
    "batch norm": lambda own, x: own.norm(x),
    "random numbers": lambda own, x: x + torch.randn_like(x),
    "one-hot": lambda own, x: x + functional.one_hot(x.argmax(1), 4),
    "cuDNN": lambda own, x: own.gru(x.T[..., None])[0][-1],
    "attention": lambda own, x: functional.scaled_dot_product_attention(*[x[:, None, None]] * 3)[:, 0, 0],
}
EAGER = {
    "item": lambda own, x: x * x.abs().max().clamp(max=1).item(),
    "list": lambda own, x: x * min(x.abs().sum(1).tolist()[0], 1),
    "literal": lambda own, x: x * torch.tensor([1, 2, 3, 4]),
    "inverse": lambda own, x: x @ torch.linalg.inv(own.layer.weight + 4 * torch.eye(4)),
    "flattening": lambda own, x: own.gru.flatten_parameters() or own.gru(x.T[..., None])[0][-1],
}
HABITS = CAPTURED | EAGER


@pytest.mark.parametrize("habit", HABITS)
def test_a_users_layer_learns_as_a_graph_or_else_eagerly(habit, gpu):
    with rf.Trainer(quick(network={"encoder": {"name": Does, "habit": habit}}, steps=96, device="cuda")) as trainer:
        layer = trainer.policies["default"].body.encoder.custom.layer
        before = layer.weight.detach().clone()
        engines = [trainer.iterate()["engine"] for _ in range(3)]
        assert not layer.weight.equal(before)
    assert engines[-1] == ("captured" if habit in CAPTURED else "eager")


@pytest.mark.parametrize("habit", ["batch norm", "cuDNN", "attention", "dropout"])
def test_capturing_and_checking_a_users_layer_take_no_extra_steps(habit, gpu):
    experiment = quick(network={"encoder": {"name": Does, "habit": habit}}, steps=96, device="cuda")
    eager, captured = (rf.train(experiment, engine=it).policy() for it in ("eager", "captured"))
    torch.testing.assert_close(captured.state_dict(), eager.state_dict(), atol=2e-5, rtol=1e-4)


def test_threads_with_streams_of_their_own_get_their_own_results(gpu):
    matrix = torch.randn(1024, 1024, device=gpu)

    def cubed(x):
        return [(matrix * x @ matrix @ matrix)[0]]

    def differences(factor):
        step = CapturedFunction(cubed, name="cube", engine="captured", device=gpu)
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.full((1,), factor, device=gpu)
            return max((step.on_device(x)[0] - cubed(x)[0]).abs().max().item() for _ in range(200))

    torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as threads:
        assert max(threads.map(differences, [1.0, 2.0])) < 1


def test_an_update_runs_eagerly_while_a_result_of_its_weights_is_kept(gpu, caplog):
    for _ in range(2):
        caplog.clear()
        with rf.Trainer(quick(device="cuda")) as trainer:
            kept = [weights.clone() for weights in trainer.policies["default"].parameters()]
            trainer.iterate()
            assert not all(map(torch.equal, kept, trainer.policies["default"].parameters()))
        assert "Call detach()" in caplog.text


def test_a_capture_that_breaks_cuda_names_the_way_out(gpu):
    program = """
import torch
from reinforge.capture import CapturedFunction
CapturedFunction(lambda x: [x + 1, torch.cuda.synchronize()][:1], name="", device=torch.device("cuda"))(torch.ones(1))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "CaptureError: CUDA could not capture a step" in done.stderr


def test_cuda_still_works_after_a_capture_has_failed(gpu):
    own = torch.Generator(gpu)
    failing = CapturedFunction(lambda x: [x + torch.rand(1, generator=own, device=gpu)], name="own", device=gpu)
    assert 0 < failing.on_device(torch.zeros(1))[0].item() < 1
    drawing = CapturedFunction(lambda x: [x + torch.rand_like(x)], name="drawing", engine="captured", device=gpu)
    assert len({drawing.on_device(torch.zeros(1))[0].item() for _ in range(5)}) == 5


def test_graphs_share_their_memory_and_outlast_each_other(gpu):
    matrix = torch.randn(2048, 2048, device=gpu)

    def squared(x):
        return [(matrix * x @ matrix)[0]]

    lasting, passing = (CapturedFunction(squared, name=it, engine="captured", device=gpu) for it in "ab")
    reserved = []
    for factor in range(40):
        x = torch.full((1,), float(factor), device=gpu)
        passing.forget()
        found = [step.on_device(x) for step in (passing, lasting, passing)]
        torch.testing.assert_close(found, [squared(x)] * 3)
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[4] < matrix.nbytes


def test_a_check_lets_intermediate_results_go(gpu):
    def chain(x):
        for _ in range(100):
            x = x.sin()
        return [x.sum()]

    x = torch.ones(2**22, device=gpu)
    step = CapturedFunction(chain, name="chain", engine="captured", device=gpu)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(2):
        step.on_device(x)
    assert torch.cuda.max_memory_allocated() - before < 10 * x.nbytes


def test_a_step_that_fits_only_once_runs_eagerly(gpu, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**28, 2**30))
    total = torch.zeros((), device=gpu)
    step = CapturedFunction(lambda x: [total.add_(x.repeat(2**28).max())], name="large", device=gpu)
    assert [step.on_device(torch.ones(1))[0].item() for _ in range(2)] == [1, 2]
    assert "half of the GPU's free memory" in caplog.text


def test_an_actor_follows_its_policy_and_ignores_the_callers_autocast(gpu):
    run = rf.train(quick("Pendulum-v1", steps=32))
    here, there = run.policy(), run.policy().to(gpu)
    actors = here.actor(), there.actor()
    for step in range(12):
        if step == 9:
            for policy in (here, there):
                for weights in policy.parameters():
                    weights.data = weights.data * 2
        observation = [0.6, 0.8, step / 4]
        with torch.autocast("cuda", torch.bfloat16):
            assert actors[1].act(observation) == pytest.approx(actors[0].act(observation), rel=1e-4, abs=1e-7)
