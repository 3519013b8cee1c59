"""Whole updates: the tape learns as eager does, and gives the same bits however it is run."""

import numpy as np
import pytest
import torch
from torch import nn

from reinforge.capture import Adam, CapturedFunction, Noise, autotune, flatten_parameters
from reinforge.capture.operands import Call
from reinforge.capture.threads import ThreadedProgram


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


class Unrolled(Recurrent):
    def forward(self, x):
        state, outputs = None, []
        for row in x:
            state = self.layer(row, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return torch.stack(outputs)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(8, 72), nn.LayerNorm(24)

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, -1)
        future = torch.arange(x.shape[1]) > torch.arange(x.shape[1])[:, None]
        return self.norm((query @ key.mT / 5).masked_fill(future, -torch.inf).softmax(-1) @ value)


BODIES = {
    "mlp": lambda: nn.Sequential(nn.Linear(8, 40), nn.Tanh(), nn.Linear(40, 24), nn.ReLU()),
    "lstm": lambda: Recurrent(nn.LSTM(8, 24)),
    "gru": lambda: Recurrent(nn.GRU(8, 24, num_layers=2)),
    "lstm_cell": lambda: Unrolled(nn.LSTMCell(8, 24)),
    "gru_cell": lambda: Unrolled(nn.GRUCell(8, 24)),
    "attention": Attention,
    "convolution": lambda: nn.Sequential(nn.Conv1d(12, 12, 3, bias=False), nn.BatchNorm1d(12), nn.Linear(6, 24)),
}


class Learner(nn.Module):
    """Two rounds of loss, backward pass and Adam, then a soft target update."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.actor = nn.Sequential(BODIES[body](), nn.Linear(24, 3))
        self.critic, self.target = (nn.Sequential(nn.Linear(8, 32), nn.ELU(), nn.Linear(32, 1)) for _ in range(2))
        self.actor_adam = Adam(self.actor.parameters(), max_grad_norm=0.5, eps=1e-5)
        self.critic_adam = Adam(self.critic.parameters(), max_grad_norm=None, eps=1e-5)
        self.target_weights, self.noise = flatten_parameters(self.target.parameters()), Noise(1)

    def update(self, x, action, rate):
        with torch.no_grad():
            goal = x[..., 0] + self.target(x + self.noise.normal(x.shape))[..., 0]
        self.critic_adam.backward(nn.functional.huber_loss(self.critic(x)[..., 0], goal))
        self.critic_adam.step(rate)
        policy = torch.distributions.Categorical(logits=self.actor(x))
        loss = -(policy.log_prob(action) * (goal - self.critic(x)[..., 0].detach()) + 0.1 * policy.entropy()).mean()
        self.actor_adam.backward(loss)
        self.target_weights.lerp_(self.critic_adam.weights, 0.1)
        return loss, self.actor_adam.step(rate), self.actor_adam.gradient


def train(step, seeds):
    generators = map(np.random.default_rng, seeds)
    return [
        step(each.normal(size=(4, 12, 8)).astype(np.float32), each.integers(0, 3, (4, 12)), np.array(1e-3, np.float32))
        for each in generators
    ]


def tape_of(step):
    (capture,) = step._captures.values()
    return capture.tape


@pytest.mark.parametrize("body", BODIES)
def test_updates_match_eager(body):
    mine, theirs = Learner(body), Learner(body)
    step = CapturedFunction(mine.update, name="update", engine="captured")
    expected = train(CapturedFunction(theirs.update, name="update", engine="eager"), range(6))
    torch.testing.assert_close(train(step, range(6)), expected, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(mine.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-5)
    assert not any(isinstance(entry, Call) for entry in tape_of(step).entries)


@pytest.mark.parametrize("body", ["mlp", "convolution"])
def test_a_resumed_run_is_identical_although_it_traces_and_checks_other_calls(body):
    whole, first, second = Learner(body), Learner(body), Learner(body)
    expected = train(CapturedFunction(whole.update, name="update", engine="captured"), range(12))
    results = train(CapturedFunction(first.update, name="update", engine="captured"), range(5))
    second.load_state_dict(first.state_dict())
    results += train(CapturedFunction(second.update, name="update", engine="captured"), range(5, 12))
    torch.testing.assert_close((results, second.state_dict()), (expected, whole.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("body", ["mlp", "lstm", "attention"])
def test_threads_change_no_bit(body, always_threaded):
    alone, together = Learner(body), Learner(body)
    torch.set_num_threads(1)
    expected = train(CapturedFunction(alone.update, name="update", engine="captured"), range(8))
    torch.set_num_threads(3)
    step = CapturedFunction(together.update, name="update", engine="captured")
    results = train(step, range(6))
    assert any(isinstance(segment, ThreadedProgram) for segment in tape_of(step).plans[0].segments)
    torch.set_num_threads(2)  # Fewer than the schedule was made for.
    results += train(step, range(6, 8))
    torch.testing.assert_close((results, together.state_dict()), (expected, alone.state_dict()), rtol=0, atol=0)


def test_a_bad_index_stops_the_whole_thread_pool(always_threaded):
    torch.set_num_threads(2)
    step = CapturedFunction(Learner("mlp").update, name="update", engine="captured")
    train(step, range(2))
    with pytest.raises(IndexError):
        step(np.zeros((4, 12, 8), np.float32), np.full((4, 12), 3), np.array(1e-3, np.float32))
    assert np.isfinite(train(step, [0])[0][0])


@pytest.mark.parametrize("times", [1, 100])
def test_the_autotuner_follows_the_faster_function(monkeypatch, times):
    clock, costs, chosen = [0.0], [1e-4, 2e-4], []
    monkeypatch.setattr(autotune, "perf_counter", lambda: clock[0])

    def run(runner, calls):
        clock[0] += calls * costs[runner]
        chosen.extend([runner] * calls)

    contest = autotune.Autotuner(2)
    for first_cost, winner in ((1e-4, 0), (1e-3, 1), (1e-4, 0)):
        costs[0] = first_cost
        for _ in range(20_000 // times):
            contest.run(times, run)
        assert chosen[-5_000:].count(winner) > 4_800
