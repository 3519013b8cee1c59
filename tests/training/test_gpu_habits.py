"""What CUDA does otherwise than the CPU: its backward thread, its generators, and what it takes time for."""

import sys

import gymnasium as gym
import pytest
import torch
from torch import nn
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import reinforge as rf
from reinforge.capture.noise import _draw_with_torch
from reinforge.core.global_randomness import GlobalRandomness, bookmark, global_fingerprint
from reinforge.envs.positions.chance import Chance
from reinforge.envs.randomness import OwnRandomness
from reinforge.policy.networks.modes import in_precision
from reinforge.presets.tensor_envs import CartPole
from tests.simulated_gpu import backward_on_another_thread, generator_of_a_gpu, simulated_gpu
from tests.support import quick, same_weights, stop_halfway

BRIEF = {"rollout_length": 4, "minibatch_size": 8, "epochs": 1, "normalize_observations": False}
SHORT = {"algorithm": BRIEF, "steps": 8, "engine": "eager"}


class Recomputing(nn.Module):
    """Its backward pass runs the layer again if it is to `save_memory`, and must do that in the same precision."""

    def __init__(self, save_memory: bool):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.save_memory = save_memory

    def wide(self, x):
        with torch.autocast("cpu", enabled=False):
            return in_precision(lambda: self.layer(x).tanh(), x.device)

    def forward(self, x):
        return checkpoint(self.wide, x, use_reentrant=False) if self.save_memory else self.wide(x)


def test_what_the_backward_pass_computes_again_sees_the_modes_of_the_update(monkeypatch):
    monkeypatch.setattr("reinforge.training.stages.updater.wants_bfloat16", lambda *_: True)
    encoders = [{"name": Recomputing, "save_memory": saves} for saves in (False, True)]
    with backward_on_another_thread():
        plain, recomputed = (rf.train(quick(network={"encoder": own}, **SHORT)).policy() for own in encoders)
    assert same_weights(plain, recomputed)


def draw_on_gpu():
    return torch.rand((), generator=torch.cuda.default_generators[0]).item()


class SeedsTorch(gym.Wrapper):
    """As VMAS does."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        return super().reset(seed=seed)


class Draws(rf.Callback):
    seen = []

    def on_iteration(self, trainer, metrics):
        self.seen.append(draw_on_gpu())


@pytest.mark.slow
def test_the_gpus_numbers_follow_the_seed_through_evaluations_and_resuming(monkeypatch):
    def drawn(train, **settings):
        monkeypatch.setattr(Draws, "seen", [])
        with generator_of_a_gpu() as generator:
            before = generator.get_state()
            train(quick(wrappers=[SeedsTorch], callbacks=[Draws()], **SHORT | {"steps": 32} | settings))
            assert generator.get_state().equal(before)
        return Draws.seen

    plain = drawn(rf.train)
    assert len(set(plain)) == 4
    assert drawn(rf.train, evaluation={"every": 8, "episodes": 1}) == plain
    assert drawn(lambda experiment: rf.resume(stop_halfway(experiment), callbacks=[Draws()])) == plain


def test_a_checkpoint_loads_with_and_without_a_gpu_and_after_cuda_starts_late():
    without = GlobalRandomness(1).state_dict()
    with generator_of_a_gpu():
        own = GlobalRandomness(1)
        own.load_state_dict(without)
        with own:
            first = draw_on_gpu()
            saved = own.state_dict()
            second = draw_on_gpu()
    GlobalRandomness(2).load_state_dict(saved)
    resumed = GlobalRandomness(2)
    resumed.__enter__()
    with generator_of_a_gpu():
        resumed.load_state_dict(saved)
        resumed.__exit__()
        with resumed:
            assert draw_on_gpu() == second != first


def test_an_env_and_a_search_have_gpu_numbers_of_their_own():
    with generator_of_a_gpu():
        before = global_fingerprint()
        env, twin = OwnRandomness(None, 3), OwnRandomness(None, 3)
        assert env.call(draw_on_gpu) == twin.call(draw_on_gpu) != env.call(draw_on_gpu)
        env.call(torch.manual_seed, 0)
        chance = Chance()
        assert chance.call(1, draw_on_gpu) == chance.call(1, draw_on_gpu) != chance.call(2, draw_on_gpu)
        assert chance.call(1, lambda: (chance.mark(), draw_on_gpu())[0] != chance.mark())
        assert global_fingerprint() == before
        rewind = bookmark()
        draw_on_gpu()
        assert global_fingerprint() != before
        rewind()
        assert global_fingerprint() == before


def test_the_gpus_normal_draw_is_splitmix64_in_19_operations():
    operations = []

    class Counting(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls):
            return False

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operations.append(func)
            return func(*args, **kwargs or {})

    state = torch.tensor([0, 1])
    with Counting():
        normal = _draw_with_torch(state, (2,), "normal")
    assert len(operations) <= 19
    uniform = [((bits >> 41 ^ 2**22) + 0.5) / 2**23 for bits in (0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4)]
    assert _draw_with_torch(torch.tensor([0, 1]), (2,), "uniform").tolist() == uniform
    assert torch.special.ndtr(normal).tolist() == pytest.approx(uniform)


def test_the_gpus_streams_of_nearby_seeds_are_unrelated():
    streams = torch.stack([_draw_with_torch(torch.tensor([seed, 0]), (20_000,), "uniform") for seed in (0, 1, 2, 256)])
    assert (streams.corrcoef() - torch.eye(4)).abs().max() < 0.03


class Offset(nn.Module):
    def forward(self, x):
        return x + torch.ones(4)


class Pull(rf.Loss):
    def forward(self, batch):
        return (batch.inputs["observation"] * torch.zeros(4)).sum()


class Windy(CartPole):
    def observe(self, state):
        return super().observe(state) + torch.ones(4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "users_code"),
    [
        (CartPole, {}),
        (Windy, {}),
        (CartPole, {"network": {"encoder": Offset}}),
        (CartPole, {"algorithm": BRIEF | {"losses": Pull}}),
    ],
)
def test_only_a_users_code_pays_for_a_default_device(env, users_code, monkeypatch):
    monkeypatch.delitem(sys.modules, "keras", raising=False)
    calls = []
    real = DeviceContext.__torch_function__
    with simulated_gpu(), rf.Trainer(quick(env, device="cuda", **SHORT | users_code)) as trainer:
        monkeypatch.setattr(DeviceContext, "__torch_function__", lambda *given: calls.append(1) or real(*given))
        trainer.train()
    assert bool(calls) == (env is Windy or bool(users_code))
