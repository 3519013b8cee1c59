"""Combines the estimators into one answer, and says when the data cannot support it."""

import math
from dataclasses import dataclass

import numpy as np

from reinforge.capture import Noise
from reinforge.core.errors import DatasetError, SettingsError
from reinforge.data.datasets.disk import earned_rewards
from reinforge.data.table import Table
from reinforge.policy import NetworkPolicy
from reinforge.policy.networks.modes import evaluating
from reinforge.spaces.leaves import Array
from reinforge.training.differences import Difference
from reinforge.training.estimation import intervals
from reinforge.training.estimation.fitted_q import fitted_q, value_bounds
from reinforge.training.estimation.intervals import Estimated
from reinforge.training.estimation.steps import LoggedSteps, follow
from reinforge.training.estimation.support import unknown_share
from reinforge.training.estimation.weighting import ImportanceWeights

_FEWEST_EFFECTIVE = 100
_FEWEST_TO_BOOTSTRAP = 10
_MOST_UNFINISHED = 0.1
_MOST_UNKNOWN = 0.5
_MOST_MISSED_IN_SILENCE = 0.01


@dataclass(frozen=True)
class Estimate:
    """A policy's expected return, as estimated from the logs of another policy."""

    method: str
    """The name of the method that the data supports best."""
    methods: dict[str, Estimated]
    """The `value` and `interval` of each method that applies: `fitted_q`, `importance_sampling` and `doubly_robust`."""
    logged: float
    """The mean return of the logged episodes, with the same discount."""
    logged_interval: tuple[float, float]
    """Its 95% interval."""
    gain: Difference
    """How much more the policy earns than the logged episodes did, paired by episode."""
    effective_episodes: float | None
    """The effective sample size of the importance weights, or None if there are none."""
    disagreement: float
    """How far the policy's actions are from the logged ones. For one discrete action, it is the share that differ."""
    warnings: list[str]
    """What the estimate assumes, and the reasons to doubt it."""

    @property
    def value(self) -> float:
        """The estimate of the best method."""
        return self.methods[self.method].value

    @property
    def interval(self) -> tuple[float, float]:
        """Its 95% interval."""
        return self.methods[self.method].interval

    def __str__(self) -> str:
        lines = [f"Estimated return {self.methods[self.method]}, by {self.method}"]
        lines.append(f"Logged return {Estimated(self.logged, self.logged_interval)}")
        lines.append(f"The policy {self.gain.in_words('the log')}")
        lines += [f"  {name}: {estimated}" for name, estimated in self.methods.items() if name != self.method]
        if self.effective_episodes is not None:
            lines.append(f"  effective episodes: {self.effective_episodes:,.1f}")
        return "\n".join([*lines, *(f"warning: {warning}" for warning in self.warnings)])


def _weights(steps: LoggedSteps, table: Table, gamma: float, warnings: list[str]) -> ImportanceWeights | None:
    if "probability" not in table.columns:
        cause = "the dataset has no `probability`"
    elif np.isnan(steps.log_prob).any():
        cause = "the policy's continuous actions have no density without `explore`"
    else:
        log_ratio = steps.log_prob - np.log(table["probability"][steps.row])
        return ImportanceWeights(steps.episode, steps.time, log_ratio, gamma)
    warnings.append(
        f"Only fitted Q evaluation applies, as {cause}. It assumes that the observations hold all that the logging "
        "policy went by, and its interval leaves out the error of its network."
    )
    return None


def first_rows(table: Table, among: Array | None, warnings: list[str]) -> Array:
    """Returns the first row of each whole episode. It raises if too few are whole."""
    firsts = np.flatnonzero((table["previous"] < 0) & ~np.isnan(earned_rewards(table)))
    unfinished = table.columns.get("unfinished", np.zeros(len(table), np.bool_))
    count = unfinished[firsts].sum()
    if count > max(_MOST_UNFINISHED * len(firsts), 1):
        raise DatasetError(
            f"{count:,} of {len(firsts):,} episodes have not ended or lack a reward, and leaving them out would favour "
            "the short ones. End each with `terminated` or `truncated`. For a server's log, dataset.missing_reward "
            "says how to count them."
        )
    if among is not None:
        firsts = firsts[np.isin(firsts, among)]
    # The episodes that `dataset.missing_reward` skips are left out however many they are.
    is_open = table.columns.get("skipped", unfinished)[firsts]
    if is_open.any():
        warnings.append(
            f"{is_open.sum():,} of {len(firsts):,} episodes have not ended or lack a reward, and are left out."
        )
    if (~is_open).sum() < 2:
        advice = "Split a long one into pieces, or set dataset.one_step=true if each row is a decision of its own"
        if is_open.any():
            advice = "End each with `terminated` or `truncated`"
        raise DatasetError(f"an estimate needs at least two whole episodes. {advice}.")
    return np.asarray(firsts[~is_open])


def estimate_return(
    policy: NetworkPolicy,
    table: Table,
    gamma: float,
    explore: bool,
    seed: int,
    among: Array | None = None,
    refuses_guesses: bool = False,
) -> Estimate:
    """Estimates the policy's return from a dataset in its own units. `among` lists the rows whose episodes count.

    With `refuses_guesses`, it raises where the logs say too little. A policy in training may still move back to them.
    """
    if policy.team:
        raise SettingsError("a team that acts together cannot be judged from the episodes of single agents.")
    random = np.random.default_rng(seed)
    warnings: list[str] = []
    firsts = first_rows(table, among, warnings)
    with evaluating(policy):
        steps = follow(policy, table, firsts, Noise(seed).to(policy.device) if explore else None)
    horizon = int(steps.time.max() + 1)
    if gamma < 1:
        horizon = min(horizon, math.ceil(3 / (1 - gamma)))
    returns = np.bincount(steps.episode, gamma**steps.time * steps.reward)
    episodes = len(firsts)
    mean = intervals.of_mean(returns, random)
    logged = intervals.allowing_for_rare(mean, returns, episodes)

    fitted = fitted_q(steps, gamma, horizon, random)
    effective = None
    unaccounted = 1.0
    method = "fitted_q"
    sampled = {"fitted_q": intervals.of_ensemble(fitted.value[:, steps.time == 0], returns)}
    methods = {"fitted_q": sampled["fitted_q"].own}
    weights = _weights(steps, table, gamma, warnings)
    if weights:
        model = fitted.held_out(steps.episode)
        effective = weights.effective_episodes(horizon)
        if effective >= _FEWEST_TO_BOOTSTRAP:
            estimators = {
                "importance_sampling": lambda counts: weights.per_decision(counts, steps.reward),
                "doubly_robust": lambda counts: weights.doubly_robust(counts, steps.reward, *model),
            }
            # Episodes that are too unlikely to be in the log lower the mean weight, but not the effective sample.
            missed = weights.unaccounted_beyond_chance(horizon)
            for name, estimator in estimators.items():
                sampled[name] = intervals.bootstrapped(estimator, returns, random)
                methods[name] = intervals.allowing_for_rare(sampled[name].own, returns, effective, missed)
            if missed > _MOST_MISSED_IN_SILENCE:
                warnings.append(
                    f"The mean weight is {missed:.0%} away from 1, so the log lacks episodes "
                    "like some of the policy's, or dataset.probability is wrong. The weighted methods' intervals "
                    "allow for that."
                )
        if effective >= _FEWEST_EFFECTIVE:
            method = "doubly_robust"
            unaccounted = weights.unaccounted(horizon)
        else:
            warnings.append(
                f"The weights leave an effective sample of {effective:.1f} of {episodes:,} episodes, so the "
                "answer rests on fitted Q evaluation, whose interval leaves out the error of its network."
            )
    share, remark = unknown_share(steps, random, unaccounted)
    if refuses_guesses and share > _MOST_UNKNOWN:
        raise DatasetError(f"{remark} Use logs with more exploration, or a policy that stays closer to these.")
    if share:
        warnings.append(f"{remark} The intervals are widened by that share of all possible returns.")
        lowest, highest = value_bounds(steps, gamma)
        methods = {name: intervals.widened(own, share, lowest[0], highest[0]) for name, own in methods.items()}
    gain = intervals.gain_with_allowances(sampled[method], methods[method], mean, logged)
    apart = np.abs(steps.proposed - steps.action[:, None]).sum(-1).mean() / 2
    return Estimate(method, methods, logged.value, logged.interval, gain, effective, float(apart), warnings)
