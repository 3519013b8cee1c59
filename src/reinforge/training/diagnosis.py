"""Points out the metrics that the manual's tables call wrong, each with the settings to try.

A finding on a healthy run would teach users to ignore them all, so each rule leaves a wide margin.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reinforge.spaces.leaves import Array
from reinforge.training.history import History, early, late

_FEWEST_ROWS = 3


class Rule(NamedTuple):
    """One symptom of one metric."""

    metric: str
    test: Callable[[Array, History], float | None]
    """Takes the metric's curve. It returns the value to show if the run has the symptom, and otherwise None."""
    symptom: str
    remedies: Sequence[str]
    """Phrases in which a setting stands in braces. Those whose setting the run lacks are left out."""
    unless: str = ""
    """A metric whose finding explains this one."""


def _high_kl(kl: Array, run: History) -> float | None:
    if np.median(kl) > 0.05:
        return float(np.median(kl))
    # A few huge steps can ruin a policy, which then hardly moves any more.
    return float(kl.max()) if (kl > 1).mean() > 0.05 else None


def _much_clipping(fraction: Array, run: History) -> float | None:
    return float(np.median(fraction)) if np.median(fraction) > 0.3 else None


def _collapsed(entropy: Array, run: History) -> float | None:
    # A continuous distribution's entropy passes 0 on its way down, while a discrete one's ends there.
    floor = 0.02 if entropy.min() >= 0 else -abs(entropy[0]) - 1
    is_tuned = len(run.curve(run.full_name("temperature"))) > 0
    return late(entropy) if late(entropy) < floor and run.has_stalled and not is_tuned else None


def _predicts_nothing(explained: Array, run: History) -> float | None:
    varies = run.returns is not None and np.ptp(run.returns) > 0
    return late(explained) if np.quantile(explained, 0.9) < 0.05 and run.has_stalled and varies else None


def _explodes(values: Array, run: History) -> float | None:
    return late(values) if late(values) > 1000 * max(early(values), 1) else None


def _spikes(norms: Array, run: History) -> float | None:
    # The normalisation in a world model magnifies its first gradients, whatever the data.
    skipped = 1 if len(run.curve("dynamics_loss")) else 0
    highest = float(norms[skipped:].max(initial=0))
    return highest if highest > 1e4 * max(float(np.median(norms)), 1) else None


def _beyond_any_return(values: Array, run: History) -> float | None:
    returns = run.curve("episode_return")
    lengths = run.curve("episode_length")
    if not len(returns) or not len(lengths):
        return _explodes(np.abs(values), run)
    # Values bootstrap past a time limit, so they may add up more steps than an episode has.
    horizon = 1 / max(1 - (run.setting("algorithm.gamma") or 0), 1e-3)
    plausible = np.abs(returns).max() * max(horizon / max(lengths.min(), 1), 1)
    # The floor allows for an entropy bonus and for scaled rewards.
    return late(values) if abs(late(values)) > 10 * max(plausible, 100) else None


def _vanished(norms: Array, run: History) -> float | None:
    return late(norms) if late(norms) < 1e-9 and not run.has_risen else None


def _overfits(losses: Array, run: History) -> float | None:
    # The other offline losses follow moving targets, so they may rise in a healthy run.
    has_risen = late(losses) - losses.min() > max(0.5 * abs(losses.min()), 0.1) and late(losses) > early(losses)
    return late(losses) if has_risen and run.setting("algorithm.name") == "bc" else None


def _near_zero(losses: Array, run: History) -> float | None:
    return late(losses) if late(losses) < 0.05 else None


def _always_equal(fraction: Array, run: History) -> float | None:
    return late(fraction) if min(early(fraction), late(fraction)) > 0.95 else None


def _fell_silent(tokens: Array, run: History) -> float | None:
    return late(tokens) if late(tokens) < 1.1 and tokens[0] > 3 else None


def _drifts(kl: Array, run: History) -> float | None:
    return late(kl) if late(kl) > max(2 * early(kl), 50) else None


def _at_limit(lag: Array, run: History) -> float | None:
    limit = run.setting("cluster.max_lag")
    return late(lag) if limit and limit > 1 and late(lag) >= 0.9 * limit else None


def _never_changes(returns: Array, run: History) -> float | None:
    return late(returns) if run.returns is not None and np.ptp(returns) == 0 else None


def _crashed(returns: Array, run: History) -> float | None:
    if run.returns is None or len(returns) < 10:
        return None
    tenths = [float(np.median(part)) for part in np.array_split(returns, 10)]
    # The second highest is a level that the run has held, and no lucky streak.
    gain = sorted(tenths)[-2] - max(returns[0], tenths[0])
    is_lost = tenths[-1] < returns[0] + 0.25 * gain
    return tenths[-1] if is_lost and gain > 5 * np.abs(np.diff(returns)).mean() else None


def _worse_when_greedy(evaluated: Array, run: History) -> float | None:
    evaluation = run.config.get("evaluation") or {}
    differs = any(map(evaluation.get, ("explore", "env", "env_args", "max_steps")))
    if differs or run.returns is None or not run.has_risen:
        return None
    start = run.returns[0]
    has_little_of_gain = evaluated[-3:].max() < start + 0.25 * (late(run.returns) - start)
    return float(evaluated[-1]) if has_little_of_gain else None


_LOWER_RATE = "a lower {algorithm.learning_rate}"
_SMALLER_STEPS = _LOWER_RATE, "fewer {algorithm.epochs}", "setting {algorithm.target_kl}"
_POLICY_RULES = [
    Rule("kl", _high_kl, "while about 0.01 is typical: updates move the policy too far", _SMALLER_STEPS),
    Rule("clip_fraction", _much_clipping, "above 0.3: updates move the policy too far", _SMALLER_STEPS, unless="kl"),
    Rule(
        "entropy",
        _collapsed,
        "so the policy has stopped exploring before its return rose",
        ["a higher {algorithm.entropy_coef}", _LOWER_RATE],
    ),
    Rule(
        "explained_variance",
        _predicts_nothing,
        "so the critic predicts nothing",
        ["setting {network.memory}", "a lower {algorithm.gamma}"],
        unless="kl",
    ),
    Rule("value_loss", _explodes, "and keeps growing", ["setting {algorithm.normalize_values}", _LOWER_RATE]),
    Rule("temperature", _explodes, "and keeps growing", ["a lower {algorithm.target_entropy}"]),
    Rule(
        "q_value",
        _beyond_any_return,
        "far beyond any plausible return: the values diverge",
        [
            _LOWER_RATE,
            "a higher {algorithm.target_update_every}",
            "a higher {algorithm.q_lambda}",
            "a higher {algorithm.steps_per_update}",
            "a lower {algorithm.expectile}",
            "a higher {algorithm.conservative_coef}",
        ],
        unless="temperature",
    ),
    Rule(
        "grad_norm",
        _spikes,
        "in a spike that points to outliers in the rewards or observations",
        ["`reinforge check` to find them"],
        unless="q_value",
    ),
    Rule("actor_grad_norm", _vanished, "so the actions may be stuck at their bounds", [_LOWER_RATE]),
    Rule(
        "validation_loss", _overfits, "well above its lowest value: the policy overfits", ["fewer {steps}", "more data"]
    ),
    Rule(
        "discriminator_loss",
        _near_zero,
        "so the discriminator wins too easily",
        ["a lower {algorithm.discriminator_learning_rate}"],
    ),
    Rule(
        "equal_groups",
        _always_equal,
        "so hardly any group has something to learn from",
        ["a higher {algorithm.group_size}", "a higher {network.language_model.temperature}", "an easier task"],
    ),
    Rule(
        "completion_tokens", _fell_silent, "so the model has fallen silent", ["a reward that does not favour silence"]
    ),
    Rule("kl_from_start", _drifts, "and keeps rising", ["a higher {algorithm.kl_coef}", _LOWER_RATE]),
]
_RUN_RULES = [
    Rule(
        "lag",
        _at_limit,
        "near the limit at which rollouts are dropped",
        ["fewer {cluster.runners}", "fewer {algorithm.epochs}", "a smaller {cluster.queue}"],
    ),
    Rule(
        "episode_return",
        _never_changes,
        "and has never changed, so the policy may not have found any reward",
        ["more {steps}", "setting {algorithm.curiosity}", "a shaped reward"],
    ),
    Rule("episode_return", _crashed, "after it had been much higher", [_LOWER_RATE]),
    Rule(
        "evaluation_return",
        _worse_when_greedy,
        "far below the return in training: the policy may rely on its randomness",
        ["setting {evaluation.explore}"],
    ),
]


def _advice(remedies: Sequence[str], run: History) -> str:
    phrases = []
    for remedy in remedies:
        words, _, setting = remedy.removesuffix("}").partition("{")
        place = run.place_of(setting) if setting else ""
        if place is not None:
            phrases.append(words + place)
    return f" Try {', or '.join(phrases)}." if phrases else ""


def _findings(rules: Sequence[Rule], run: History) -> Iterator[str]:
    found = set()
    for rule in rules:
        name = run.full_name(rule.metric)
        curve = run.curve(name)
        if len(curve) < _FEWEST_ROWS or rule.unless in found:
            continue
        value = rule.test(curve, run)
        if value is not None:
            found.add(rule.metric)
            yield f"{name} is {value:.3g}, {rule.symptom}.{_advice(rule.remedies, run)}"


def _policies(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the names in front of the policies' metrics. Each policy that learns has a gradient."""
    names = dict.fromkeys(name for row in rows for name in row if name.endswith("grad_norm"))
    prefixes = dict.fromkeys(["", *(name.rpartition("/")[0] for name in names)])
    return [prefix for prefix in prefixes if prefix.removeprefix("evaluation_") not in ("info", "info_total")]


def diagnose(rows: Sequence[Mapping[str, Any]], config: Mapping[str, Any]) -> list[str]:
    """Returns a finding for each symptom, given the rows of metrics.jsonl and the content of config.yaml."""
    if not rows:
        return []
    run = History(rows, config)
    findings = [
        found for policy in _policies(rows) for found in _findings(_POLICY_RULES, History(rows, config, policy))
    ]
    findings += _findings(_RUN_RULES, run)
    if run.is_long and rows[-1].get("episodes") == 0 and not config.get("dataset"):
        findings.append("episode_return is null, as no episode has ended. Try TimeLimit among the wrappers.")
    return findings
