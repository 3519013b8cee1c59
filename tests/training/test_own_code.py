"""Whole runs with a user's encoder, connector or objective that does more than compute."""

import enum
import json
import sys
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn

import reinforge as rf
from reinforge.policy.attributes import attributes_of, set_attributes
from reinforge.policy.unsaved import UnsavedState
from tests.games import Chase
from tests.own_parts import Gated, Scaled, Thaw, TwoLayers
from tests.support import learner_of, policy_for, quick, replayed, same_weights, stop_halfway, weights


def encoder_of(trainer):
    return trainer.policies["default"].body.encoder.custom


NETWORK = {"encoder": TwoLayers}


@pytest.mark.parametrize(
    "experiment",
    [quick(network=NETWORK), replayed(network=NETWORK), replayed("Pendulum-v1", "sac", NETWORK)],
    ids=["ppo", "dqn", "sac"],
)
@pytest.mark.slow
def test_a_layer_learns_from_the_update_after_it_is_unfrozen(experiment, caplog):
    with rf.Trainer(experiment) as trainer:
        frozen, before = encoder_of(trainer).first, weights(encoder_of(trainer).first)
        for _ in range(6):
            trainer.iterate()
        assert same_weights(frozen, before)
        frozen.requires_grad_(True)
        assert trainer.iterate()["engine"] == "captured"
        assert not same_weights(frozen, before)
    assert "eager" not in caplog.text


@pytest.mark.slow
def test_a_run_resumes_exactly_after_a_callback_has_changed_its_network():
    experiment = quick(network={"encoder": TwoLayers}, callbacks=[{"name": Thaw, "at": 64}])
    whole, resumed = rf.train(experiment).policy(), rf.resume(stop_halfway(experiment)).policy()
    assert same_weights(whole, resumed)
    assert resumed.body.encoder.custom.scale == 0.5


def test_a_changed_attribute_acts_in_the_next_rollout_and_is_deployed():
    with rf.Trainer(quick(network={"encoder": Scaled}, connectors=[], algorithm={"learning_rate": 0})) as trainer:
        for _ in range(5):
            trainer.iterate()
        encoder_of(trainer).scale = 0.0
        metrics = trainer.iterate()
    assert (metrics["entropy"], metrics["kl"]) == pytest.approx((np.log(2), 0), abs=1e-7)
    assert metrics["engine"] == "captured"
    assert rf.load(trainer.run_dir, trust_code=True).body.encoder.custom.scale == 0


@pytest.mark.slow
def test_an_opponent_keeps_the_attributes_of_its_time():
    experiment = quick(
        Chase, network={"encoder": TwoLayers}, self_play={"snapshot_every": 64}, callbacks=[{"name": Thaw, "at": 96}]
    )
    with rf.Trainer(experiment) as trainer:
        trainer.train()
        slots = trainer._loop.stages.collector.runner.router
    loaded = {steps: next(iter(it.values())) for steps, it in zip(slots._loaded, slots._slots, strict=True)}
    assert [loaded[steps].body.encoder.custom.scale for steps in (0, 64, 128)] == [1, 1, 0.5]


@pytest.mark.slow
def test_a_forward_that_counts_its_calls_runs_as_in_eager(caplog):
    auto, eager = (rf.train(quick(network={"encoder": Gated}, engine=it)) for it in ("auto", "eager"))
    first, second = (run.policy().body.encoder.custom for run in (auto, eager))
    assert first.calls == second.calls > 200
    assert same_weights(auto.policy(), eager.policy()) and auto.metrics[-1]["engine"] == "eager"
    assert "acting runs in eager PyTorch, which is slower, because it changes" in caplog.text
    with pytest.raises(rf.CaptureError, match=r"Gated\.calls"):
        rf.train(quick(network={"encoder": Gated}, engine="captured"))


def with_pretrained_part(space):
    torch.manual_seed(1)
    part = nn.Sequential(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8), nn.Dropout())
    return nn.Sequential(part.requires_grad_(False).eval(), nn.Linear(8, 8), nn.BatchNorm1d(8))


@pytest.mark.parametrize("engine", ["eager", "captured"])
@pytest.mark.parametrize("experiment", [quick(evaluation={"episodes": 1}), replayed()], ids=["ppo", "dqn"])
@pytest.mark.slow
def test_a_pretrained_part_never_changes(experiment, engine):
    run = rf.train(experiment, network={"encoder": with_pretrained_part}, engine=engine)
    trained = run.policy().body.encoder.custom
    assert same_weights(trained[0], with_pretrained_part(Box(0, 1, (4,)))[0])
    assert trained[2].num_batches_tracked > 0


def experiment_for(objective, steps=10**6):
    class Own(rf.Algorithm):
        rollout_length: int = 4

        def build(self, learner):
            return objective(learner)

    return rf.Experiment(env="CartPole-v1", algorithm=Own(), num_envs=1, steps=steps)


def trained(objective, iterations=1):
    with rf.Trainer(experiment_for(objective)) as trainer:
        metrics = [trainer.iterate() for _ in range(iterations)][-1]
        return learner_of(trainer).objective, metrics


def raising(module):
    """A loss whose gradient is constant, so each Adam step moves the weights by the learning rate."""
    return lambda minibatch: (-sum(it.sum() for it in module.parameters()), {})


def zeros():
    return nn.ParameterList([torch.zeros(1)])


class TwoMinimizers(rf.Objective):
    def __init__(self, learner):
        super().__init__(learner)
        self.first, self.second, self.shared = zeros(), zeros(), zeros()
        owners = nn.ModuleList([self.first, self.shared]), nn.ModuleList([self.shared, self.second])
        rates = rf.Schedule(start=0.1), rf.Schedule(start=0.0001)
        self.steps = [learner.minimizer(raising(it), [it], rate) for it, rate in zip(owners, rates, strict=True)]

    def update(self, table):
        for step in self.steps:
            step({})


def test_two_minimizers_without_names_keep_their_rates_and_both_train_what_they_share():
    objective, metrics = trained(TwoMinimizers, 10)
    moved = [it[0].item() for it in (objective.first, objective.second, objective.shared)]
    assert moved == pytest.approx([1, 0.001, 1.001], rel=1e-4)
    assert (metrics["learning_rate"], metrics["minimizer_2_learning_rate"]) == pytest.approx((0.1, 0.0001), rel=1e-3)
    assert metrics["loss"] != metrics["minimizer_2_loss"]


class Adds(rf.Connector):
    def __init__(self, spaces, key: str):
        super().__init__(spaces)
        self.key = key
        self.spaces[key] = Box(0, 9, ())

    def initial_state(self):
        return {"count": torch.zeros(())}

    def forward(self, inputs, state):
        return {self.key: state["count"]}, {"count": state["count"] + 1}


@pytest.mark.parametrize(
    ("experiment", "key"),
    [
        *((quick(), key) for key in ("step", "target", "advantage", "value", "row", "action", "log_prob", "world")),
        *((replayed(), key) for key in ("step", "discount", "previous")),
    ],
)
def test_an_input_that_training_would_overwrite_is_refused(experiment, key):
    with pytest.raises(rf.SettingsError, match=f"connectors: an output is named '{key}'"):
        rf.train(experiment, connectors=[{"name": Adds, "key": key}])


def test_a_name_that_only_another_algorithm_uses_is_free():
    assert rf.train(replayed(), connectors=[{"name": Adds, "key": "target"}]).metrics[-1]["updates"] > 0


class Hoarder(rf.Objective):
    """Trains with an optimiser of its own, on all that an objective may keep between updates."""

    def __init__(self, learner):
        super().__init__(learner)
        self.optimiser = torch.optim.AdamW(self.policy.parameters(), 0.01)
        self.annealing = torch.optim.lr_scheduler.StepLR(self.optimiser, 2)
        self.recent, self.totals = deque(maxlen=3), {"reward": np.zeros(1)}
        self.generator, self.offset, self.updates = np.random.default_rng(0), torch.zeros(()), 0

    def update(self, table):
        self.recent.append(table["observation"].mean())
        self.totals["reward"] += table["reward"].sum()
        self.offset, self.updates = self.offset + self.generator.normal(), self.updates + 1
        goal = float(sum(self.recent) + self.totals["reward"][0] % 3) + self.offset * self.updates
        self.optimiser.zero_grad()
        sum((it - goal).square().sum() for it in self.policy.parameters()).backward()
        self.optimiser.step()
        self.annealing.step()


@pytest.mark.slow
def test_all_that_an_objective_holds_is_saved():
    experiment = experiment_for(Hoarder, steps=40)
    assert same_weights(rf.train(experiment).policy(), rf.resume(stop_halfway(experiment)).policy())


class RunStats:
    count = 0

    def __call__(self):
        self.count += 1


@pytest.mark.parametrize("kind", [RunStats, RunningMeanStd])
def test_a_plain_object_in_an_objective_is_saved(kind):
    class Keeper(rf.Objective):
        def __init__(self, learner):
            super().__init__(learner)
            self.statistics = kind()

        def update(self, table):
            self.statistics.count += 1
            self.learner.log("count", self.statistics.count)

    assert rf.resume(stop_halfway(experiment_for(Keeper, steps=16))).metrics[-1]["count"] == pytest.approx(4, abs=0.01)


def keeping_a_stream(start):
    class Keeper(rf.Objective):
        def __init__(self, learner):
            super().__init__(learner)
            self.output = sys.stdout

        def update(self, table):
            if self.learner.progress.before == start:
                self.stream = (number for number in range(9))

    return experiment_for(Keeper, steps=16)


def test_what_cannot_be_saved_is_refused_at_the_first_update_or_else_on_resuming():
    with pytest.raises(rf.TrainingError, match=r"Keeper.stream changes but cannot be saved.*state_dict"):
        rf.train(keeping_a_stream(0))
    path = stop_halfway(keeping_a_stream(4))
    with pytest.raises(rf.CheckpointError, match=r"Keeper.stream had changed.*Fork"):
        rf.resume(path)
    assert rf.fork(path).metrics[-1]["steps"] == 16


@pytest.mark.parametrize("value", [np.float32(0.5), torch.tensor(0.5, requires_grad=True), np.array([0.5])], ids=repr)
def test_any_single_number_can_be_logged(value):
    class Logs(rf.Objective):
        def update(self, table):
            self.learner.log("mine", value)

    rf.train(experiment_for(Logs, steps=4), run_dir="run")
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])["mine"] == 0.5


def test_a_metric_that_is_no_number_is_refused_where_it_is_logged():
    class Logs(rf.Objective):
        def update(self, table):
            self.learner.log("mine", torch.zeros(2))

    with pytest.raises(rf.SettingsError, match="'mine' should be one number"):
        trained(Logs)


class Halved(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4).requires_grad_(False).bfloat16()

    def forward(self, observation):
        return self.layer(observation.bfloat16()).float()


@pytest.mark.slow
def test_frozen_weights_in_bfloat16_are_saved():
    experiment = replayed(network={"encoder": Halved}, steps=96)
    assert same_weights(rf.train(experiment).policy(), rf.resume(stop_halfway(experiment)).policy())


def scripted(space):
    return torch.jit.script(nn.Sequential(nn.Linear(space.shape[0], 8), nn.Tanh()))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_encoder_trains():
    assert rf.resume(stop_halfway(quick(network={"encoder": scripted}, steps=64))).metrics[-1]["engine"] == "captured"


class Forgetful(rf.Objective):
    def __init__(self, learner):
        super().__init__(learner)
        self.pending = [1]

    def update(self, table):
        self.learner.log("pending", len(self.pending or ()))
        self.pending = None


def test_what_an_objective_has_dropped_stays_dropped():
    assert rf.resume(stop_halfway(experiment_for(Forgetful, steps=8))).metrics[-1]["pending"] == 0


class Centred(rf.Connector):
    """It keeps its statistics in plain attributes, with a flag that says that they exist."""

    def __init__(self, spaces):
        super().__init__(spaces)
        self.is_fitted, self.mean, self.total = False, None, np.zeros(1)

    def forward(self, inputs, state):
        return {"observation": inputs["observation"] - (self.mean if self.is_fitted else 0)}, state

    def fit(self, inputs):
        self.total += 1
        self.is_fitted, self.mean = True, inputs["observation"].mean(0) / self.total.item()


class Fading(rf.Exploration):
    chance = 1.0

    def __init__(self):
        super().__init__()
        self.rate = self.schedule("rate", rf.Schedule(start=1.0, end=0.0))

    def begin(self, steps, share, noise):
        self.chance /= 2
        return super().begin(steps, share, noise) | {"chance": self.chance, "seen": float(self.rate)}

    def forward(self, distribution, situation):
        return distribution.mode()


@pytest.mark.slow
def test_plain_attributes_of_a_connector_and_an_exploration_are_saved():
    experiment = replayed(algorithm={"name": "dqn", "exploration": Fading}, connectors=[Centred], steps=96)
    whole, resumed = rf.train(experiment), rf.resume(stop_halfway(experiment))
    assert same_weights(whole.policy(), resumed.policy())
    assert resumed.metrics[-1]["seen"] == whole.metrics[-1]["seen"]
    assert resumed.metrics[-1]["chance"] == 2**-6 and resumed.policy().connectors.connectors[0].total == 6


def test_an_older_snapshot_brings_back_the_default_of_the_class():
    policy = policy_for(Box(0, 1, (4,)), encoder=Scaled)
    older, policy.body.encoder.custom.scale = policy.snapshot(), 0.5
    policy.load_snapshot(older)
    assert policy.body.encoder.custom.scale == 1


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = torch.randn(4, 8)

    def forward(self, observation):
        return observation @ self.matrix


def test_a_random_tensor_that_is_no_buffer_is_deployed():
    with rf.Trainer(quick(network={"encoder": Projected})) as trainer:
        trainer.iterate()
    assert rf.load(trainer.run_dir, trust_code=True).body.encoder.custom.matrix.equal(encoder_of(trainer).matrix)


class Masked(Scaled):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(4, dtype=torch.bool))

    def forward(self, observation):
        return super().forward(observation) * self.mask


def test_a_change_reaches_the_target_network_and_the_perturbed_copy():
    algorithm = {"name": "dqn", "exploration": "parameter_noise", "target_update_every": 1}
    with rf.Trainer(replayed(algorithm=algorithm, network={"encoder": Masked})) as trainer:
        encoder_of(trainer).mask[0], encoder_of(trainer).scale = False, 0.5
        for _ in range(4):
            trainer.iterate()
        masks = [it.mask for it in learner_of(trainer).objective.modules() if isinstance(it, Masked)]
        explorations = trainer._loop.stages.collector._learning["default"]._exploration.modules()
    (perturbed,) = (it._policies[1] for it in explorations if hasattr(it, "_policies"))
    assert masks and not any(it[0] for it in masks) and perturbed.body.encoder.custom.scale == 0.5


class Aliases(rf.Objective):
    """Its constructor's tensors share memory with the policy and with each other."""

    def __init__(self, learner):
        super().__init__(learner)
        self.best, self.totals = self.policy.state_dict(), [torch.zeros(())] * 2

    def update(self, table):
        self.best = {name: torch.zeros_like(it) for name, it in self.best.items()}
        self.totals[0] = self.totals[0] + 1
        self.learner.log("total", self.totals[0])


def test_restoring_one_tensor_overwrites_no_other():
    experiment = experiment_for(Aliases, steps=8)
    whole, resumed = rf.train(experiment), rf.resume(stop_halfway(experiment))
    assert same_weights(whole.policy(), resumed.policy()) and resumed.metrics[-1]["total"] == 2


class Curriculum(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scales = nn.Linear(4, 4), [1.0]
        self.layers = [self.layer]

    def forward(self, observation):
        return self.layers[0](observation) * self.scales[-1]


def test_a_changed_list_is_saved_and_a_list_of_layers_keeps_them():
    with rf.Trainer(quick(network={"encoder": Curriculum}, checkpoint_every=32)) as trainer:
        trainer.iterate()
        encoder_of(trainer).scales.append(2.0)
        trainer.train()
    encoder = rf.load(trainer.run_dir, trust_code=True).body.encoder.custom
    assert (encoder.scales, encoder.layers) == ([1, 2], [encoder.layer])


class Stage(enum.Enum):
    EARLY = 0
    LATE = 1


class Staged(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.stage = Stage.EARLY
        self.history = []
        self.pending = None


def test_a_modules_enums_are_restored_as_members():
    trained, fresh = Staged(), Staged()
    initial = attributes_of(fresh)
    unsaved = UnsavedState(trained)
    trained.stage = trained.pending = Stage.LATE
    trained.history.append(Stage.EARLY)
    assert not unsaved.lost(trained)
    set_attributes(fresh, attributes_of(trained))
    assert (fresh.stage, fresh.history, fresh.pending) == (Stage.LATE, [Stage.EARLY], Stage.LATE)
    set_attributes(fresh, initial)
    assert (fresh.stage.name, fresh.history, fresh.pending) == ("EARLY", [], None)
