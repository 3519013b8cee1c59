"""Measures how often a policy takes actions that the logs say nothing about."""

import numpy as np
import torch

from reinforge.training.estimation.steps import LoggedSteps

_MOST_UNSUPPORTED = 0.1
_MOST_UNSEEN = 0.01
_NEIGHBOURS = 100
_PROBED = 500
_SEARCHED = 20_000


def _unsupported_share(steps: LoggedSteps, random: np.random.Generator) -> float:
    """Returns the share of states in which the log has no action like the policy's among those of the nearest states.

    An action is unlike them if it lies further from them than 95% of the logged actions do from theirs.
    """
    searched = random.permutation(len(steps.time))[:_SEARCHED]
    state = torch.from_numpy(steps.state[searched] / (steps.state.std(0) + 1e-6))
    distances = torch.cdist(state[:_PROBED], state).fill_diagonal_(torch.inf)
    nearest = distances.topk(min(_NEIGHBOURS, len(state) - 1), largest=False).indices.numpy()
    taken = steps.action[searched[nearest]]
    probed = searched[:_PROBED]
    logged = np.linalg.norm(taken - steps.action[probed][:, None], axis=-1).min(1)
    own = np.linalg.norm(taken - steps.proposed[probed, 0][:, None], axis=-1).min(1)
    is_unlike = (own > np.quantile(logged, 0.95) + 1e-6) & (steps.proposed[probed, 0] != steps.action[probed]).any(1)
    return float(is_unlike.mean())


def _share_with_unseen_choice(steps: LoggedSteps) -> float:
    """Returns the share of episodes in which the policy makes a discrete choice that occurs nowhere in the log."""
    is_unseen = ~steps.action.any(0) & np.isin(steps.proposed, (0, 1)).all((0, 1))
    of_step = steps.proposed[:, :, is_unseen].any(2).mean(1)
    return float(np.bincount(steps.episode, of_step).clip(max=1).mean())


def unknown_share(steps: LoggedSteps, random: np.random.Generator, unaccounted: float) -> tuple[float, str]:
    """Returns the share of the return that no method can know and a sentence on it, or 0 if it is negligible.

    `unaccounted` is the share of the policy's episodes that the importance weights do not vouch for.
    """
    problem = "the policy takes an action that the log never took"
    share = _share_with_unseen_choice(steps)
    if share > _MOST_UNSEEN:
        return share, f"In {share:.0%} of the episodes, {problem}. No method can know what follows it."
    # An action that the log explores only rarely is missing among a state's neighbours, though the weights know it.
    share = min(_unsupported_share(steps, random), unaccounted)
    if share > _MOST_UNSUPPORTED:
        return (
            share,
            f"In {share:.0%} of the logged states, {problem} in similar ones. No method can know what follows.",
        )
    return 0.0, ""
