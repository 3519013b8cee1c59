"""The GPU path: its logic on the CPU, with a stand-in for the CUDA graph, and the real thing where there is one."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import reinforge as rf
from reinforge.capture import CapturedFunction, graphs
from reinforge.capture.noise import _draw_with_torch
from tests.support import learner_of, quick, replayed, same_weights
from tests.toys import Recall, Spot

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    def traced(function, inputs, device):
        program = make_fx(function)(*inputs)
        outputs = [it.clone() for it in program(*inputs)]
        return lambda: [out.copy_(it) for out, it in zip(outputs, program(*inputs), strict=True)], outputs

    if request.param == "cpu":
        monkeypatch.setattr(graphs, "capture_graph", traced)
    return torch.device(request.param)


def test_capturing_and_checking_leave_no_trace(device):
    total = torch.zeros(2, device=device)
    step = CapturedFunction(lambda x: [total[:1].add_(x) * 2], name="sum", engine="captured", device=device)
    assert [step.on_device(torch.ones(1))[0].item() for _ in range(9)] == list(range(2, 20, 2))
    assert total.tolist() == [9, 0]


def test_a_python_value_that_changes_is_captured_again(device):
    factor = [2]

    def scale(x):
        return [x * factor[0]]

    step = CapturedFunction(
        scale, name="scaling", engine="captured", device=device, reads=lambda: [scale], vigilant=True
    )
    assert [step.on_device(torch.ones(1))[0].item() for _ in range(5)] == [2] * 5
    factor[0] = 3
    assert step.on_device(torch.ones(1))[0].item() == 3


def test_a_change_that_no_guard_sees_is_caught_by_a_check(device):
    factor = [2]
    step = CapturedFunction(lambda x: [x * factor[0]], name="scaling", engine="captured", device=device)
    step.on_device(torch.ones(1))
    factor[0] = 3
    with pytest.raises(rf.CaptureError, match="a Python value that changed"):
        step.on_device(torch.ones(1))


def test_reading_a_value_is_refused_before_any_capture(device, monkeypatch):
    monkeypatch.delattr(graphs, "capture_graph")
    step = CapturedFunction(lambda x: [x * x.item()], name="reading", engine="captured", device=device)
    with pytest.raises(rf.CaptureError, match="reads a tensor's value"):
        step.on_device(torch.ones(1))


def test_a_sparse_tensor_is_refused_before_any_capture(device):
    step = CapturedFunction(lambda x: [x.to_sparse().to_dense()], name="sparse", engine="captured", device=device)
    with pytest.raises(rf.CaptureError):
        step.on_device(torch.ones(1))


def test_a_tensor_that_is_replaced_is_caught(device):
    held = [torch.ones(1, device=device)]
    step = CapturedFunction(lambda x: [x * held[0]], name="scaling", engine="captured", device=device)
    step.on_device(torch.ones(1))
    held[0], _kept = held[0] * 1.005, held[0]
    with pytest.raises(rf.CaptureError, match="replaced by another"):
        step.on_device(torch.ones(1))


def test_a_replay_that_gives_other_results_is_caught_and_undone(device):
    total = torch.zeros(1, device=device)
    step = CapturedFunction(lambda x: [total.add_(x)], name="sum", engine="captured", device=device)
    step.on_device(torch.ones(1))
    (graph,) = step._graphs.values()
    graph._replay = lambda: total.add_(10)
    with pytest.raises(rf.CaptureError, match="results differ"):
        for _ in range(3):
            step.on_device(torch.ones(1))
    assert total.item() == 21


def test_a_tensor_that_is_pointed_at_shared_memory_is_put_back_too(device):
    total = torch.zeros(1, device=device)

    def add(x):
        return [x.new_empty(0).set_(total.untyped_storage()) * 2, total.add_(x)]

    graphs.EagerRun(add, [torch.ones(1, device=device)], device).undo()
    assert total.item() == 0


def test_a_step_that_draws_nothing_leaves_the_generators_to_other_threads(device):
    run = graphs.EagerRun(lambda x: [x + 1], [torch.ones(1, device=device)], device)
    drawn = torch.rand(4, device=device)
    run.undo()
    assert not drawn.equal(torch.rand(4, device=device))


def test_a_tensor_whose_memory_moves_is_captured_again(device):
    held = torch.ones(1, device=device)
    step = CapturedFunction(lambda x: [x * held], name="scaling", engine="captured", device=device)
    for _ in range(4):
        step.on_device(torch.ones(1))
    (first,) = step._graphs.values()
    held.untyped_storage().resize_(4096)
    held.fill_(3)
    assert step.on_device(torch.ones(1))[0].item() == 3
    assert first not in step._graphs.values()


def test_a_graph_that_is_reported_as_outdated_is_captured_again(device):
    factor = [2]
    step = CapturedFunction(lambda x: [x * factor[0]], name="scaling", device=device, real_time=True)
    assert [step.on_device(torch.ones(1))[0].item() for _ in range(4)] == [2] * 4
    factor[0] = 3
    step.outdate("the factor")
    assert step.on_device(torch.ones(1))[0].item() == 3


def test_the_devices_noise_is_uniform_normal_and_counted(device):
    state = torch.tensor([7, 0], device=device)
    uniform, normal = (_draw_with_torch(state, (100, 1000), kind) for kind in ("uniform", "normal"))
    assert 0 < uniform.min() < uniform.max() < 1
    assert [it.item() for it in (uniform.mean(), uniform.var(), normal.mean(), normal.var())] == pytest.approx(
        [0.5, 1 / 12, 0, 1], abs=0.015
    )
    assert abs(torch.corrcoef(torch.stack([uniform.ravel()[1:], uniform.ravel()[:-1]]))[0, 1]) < 0.015
    assert state.tolist() == [7, 200_000]


@pytest.mark.parametrize(
    "experiment",
    [
        quick(Recall, {"target_kl": 1}, network={"memory": "gru"}, engine="eager"),
        replayed(Recall, "rainbow", engine="eager"),
    ],
    ids=["rollout", "replay"],
)
@pytest.mark.slow
def test_minibatches_as_tensors_give_the_same_update(experiment):
    with rf.Trainer(experiment) as trainer:
        for owner in (learner_of(trainer), *learner_of(trainer).minimizers):
            owner.keeps_on_device = True
        trainer.train()
    assert same_weights(rf.train(experiment).policy(), trainer.policies["default"])


@pytest.mark.slow
def test_bfloat16_learns_from_pictures():
    experiment = quick(Spot, {"learning_rate": 2e-3}, env_args={"shape": (16, 16, 1), "value": 255}, steps=480)
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("the processor has no bfloat16")
    run = rf.train(experiment, precision="bfloat16", engine="captured", device="cpu")
    assert run.evaluate(20).mean_return == 1
    assert not same_weights(run.policy(), rf.train(experiment).policy())


def test_bfloat16_is_refused_where_the_hardware_lacks_it(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    with pytest.raises(rf.SettingsError, match="no bfloat16"):
        rf.train(quick(precision="bfloat16", device="cpu"))
