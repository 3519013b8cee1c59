"""IMPALA (Espeholt et al. 2018) and APPO: A2C and PPO with V-trace, for rollouts that older weights collected."""

from typing import ClassVar

import numpy as np

from reinforge.algorithms.a2c import A2C, A2CObjective
from reinforge.algorithms.common.on_policy import ActorCritic, OnPolicy
from reinforge.algorithms.common.returns import v_trace
from reinforge.algorithms.ppo import PPO, PPOObjective
from reinforge.capture.named import Tensors
from reinforge.core.registry import register
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count, Fraction, Positive
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.spaces.leaves import Array


class VTrace(OnPolicy):
    """The settings of V-trace, which corrects for the policy having changed since it collected a rollout."""

    takes_stale_rows: ClassVar[bool] = True

    rho_clip: Positive = 1.0
    """The cap on the importance ratio that weights each step's TD error (rho-bar)."""
    trace_clip: Positive = 1.0
    """The cap on the importance ratio with which later TD errors are carried back (c-bar)."""


@register("algorithm", "impala")
class IMPALA(VTrace, A2C):
    """One pass of policy gradients over each rollout, with V-trace to correct for rollouts from older weights."""

    learning_rate: Rate = Schedule(start=2e-3, end=0)
    rollout_length: Count = 32
    minibatch_size: Count = 4096
    normalize_advantages: bool = False
    entropy_coef: Rate = 0.01

    def build(self, learner: Learner) -> "IMPALAObjective":
        return IMPALAObjective(self, learner)


@register("algorithm", "appo")
class APPO(VTrace, PPO):
    """PPO's clipped loss on V-trace advantages, which correct for rollouts from older weights."""

    learning_rate: Rate = Schedule(start=5e-4, end=0)
    gamma: Fraction = 0.99
    entropy_coef: Rate = 0.0
    rollout_length: Count = 128
    minibatch_size: Count = 256
    epochs: Count = 2

    def build(self, learner: Learner) -> "APPOObjective":
        return APPOObjective(self, learner)


class VTraceActorCritic(ActorCritic):
    """An actor-critic whose advantages and value targets come from V-trace in place of GAE."""

    _settings: VTrace

    def estimates(self, sequences: Tensors) -> Tensors:
        distribution, features = self.evaluate(sequences)
        return self._all_values(features) | {"present_log_prob": distribution.log_prob(sequences)}

    def advantages(self, table: Table, reward: Array, value: Array) -> tuple[Array, Array]:
        settings = self._settings
        ratio = np.exp((table["present_log_prob"] - table["log_prob"]).clip(max=20))
        table["rho"] = ratio.clip(max=settings.rho_clip)
        trace = ratio.clip(max=settings.trace_clip)
        return v_trace(
            table["next"], reward, table["terminated"], value, table["rho"], trace, settings.gamma, settings.gae_lambda
        )


class IMPALAObjective(VTraceActorCritic, A2CObjective):
    """Weights each advantage by its clipped importance ratio rho."""

    def advantages(self, table: Table, reward: Array, value: Array) -> tuple[Array, Array]:
        advantage, correction = super().advantages(table, reward, value)
        return table["rho"] * advantage, correction


class APPOObjective(VTraceActorCritic, PPOObjective):
    """Leaves rho out of the advantages, since the ratio in PPO's loss already plays that part."""

    _settings: APPO
