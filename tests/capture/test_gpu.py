"""The GPU path: its logic on the CPU, with a stand-in for the CUDA graph, and the real thing where there is one."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import reinforge as rf
from reinforge.capture import Step, graphs
from reinforge.capture.noise import _draw_with_torch
from tests.support import learner_of, quick, replayed, same_weights, stop_halfway
from tests.toys import Recall, Spot

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    def traced(function, inputs):
        program = make_fx(function)(*inputs)
        outputs = [it.clone() for it in program(*inputs)]
        return lambda: [out.copy_(it) for out, it in zip(outputs, program(*inputs), strict=True)], outputs

    if request.param == "cpu":
        monkeypatch.setattr(graphs, "_capture", traced)
    return torch.device(request.param)


def test_capturing_and_checking_leave_no_trace(device):
    total = torch.zeros(2, device=device)
    step = Step(lambda x: [total[:1].add_(x) * 2], name="sum", engine="captured", device=device)
    assert [step.on_device(torch.ones(1))[0].item() for _ in range(9)] == list(range(2, 20, 2))
    assert total.tolist() == [9, 0]


def test_a_python_value_that_changes_is_caught(device, caplog):
    factor = [2]
    step = Step(lambda x: [x * factor[0]], name="scaling", device=device)
    assert step.on_device(torch.ones(1))[0].item() == 2
    factor[0] = 3
    assert (step.on_device(torch.ones(1))[0].item(), step.engine) == (3, "eager")
    assert "a Python value that changed" in caplog.text


def test_reading_a_value_falls_back_before_any_capture(device, caplog):
    total = torch.zeros(1, device=device)
    step = Step(lambda x: [total.add_(x) * x.item()], name="reading", device=device)
    assert (step.on_device(torch.ones(1))[0].item(), step.engine) == (1, "eager")
    assert "reads a tensor's value" in caplog.text


def test_a_tensor_that_is_replaced_is_caught(device):
    held = [torch.ones(1, device=device)]
    step = Step(lambda x: [x * held[0]], name="scaling", engine="captured", device=device)
    step.on_device(torch.ones(1))
    held[0], _kept = held[0] + 1, held[0]
    with pytest.raises(rf.CaptureError, match="results differ"):
        for _ in range(3):
            step.on_device(torch.ones(1))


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
def test_minibatches_as_tensors_give_the_same_update(experiment):
    with rf.Trainer(experiment) as trainer:
        learner_of(trainer).resident = True
        trainer.train()
    assert same_weights(rf.train(experiment).policy(), trainer.policies["default"])


@needs_gpu
@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_a_gpu_learns_as_graphs_and_resumes(algorithm):
    experiment = rf.Experiment(
        env=Recall,
        algorithm=algorithm,
        network={"memory": "gru", "window": 4},
        steps=14_000,
        device="cuda",
        engine="captured",
    )
    assert rf.resume(stop_halfway(experiment)).evaluate(30).mean_return == 1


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
