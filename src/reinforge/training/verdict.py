"""The last word of a run: whether the policy that it deploys beats its baselines and keeps its limits."""

import json
from dataclasses import asdict

from reinforge.core.files import replace_text
from reinforge.core.seeding import derive_seed
from reinforge.storage.folder import VERDICT, RunFolder
from reinforge.storage.loading import load_all
from reinforge.training.evaluation import evaluate
from reinforge.training.evaluation_config import EvaluationConfig, count_prompts
from reinforge.training.experiment import Experiment

# A policy that an evaluation found just within a limit needs more episodes to show that again.
_MORE_EPISODES = 4


def give_verdict(experiment: Experiment, folder: RunFolder) -> tuple[str, bool]:
    """Plays the default checkpoint, and stores the result. Returns it in words, and whether all limits are kept.

    The episodes are new ones, since those that picked `best` would flatter it.
    """
    assert experiment.evaluation is not None
    seed = derive_seed(experiment.evaluation.seed, "verdict") % 2**31
    episodes = _MORE_EPISODES * experiment.evaluation.episodes
    prompts = count_prompts(experiment, experiment.evaluation)
    if prompts:
        episodes = min(episodes, prompts)
    settings = experiment.evaluation.changed(seed=seed, episodes=episodes)
    checkpoint = folder.default_checkpoint()
    policies = load_all(folder.path, checkpoint, frozen=True)
    evaluation = evaluate(EvaluationConfig.of(experiment, settings), policies, {})
    sentences = []
    if folder.misses_limits:
        sentences.append("The run has no policy within its limits. Train for longer, or raise them.")
    played = "new episodes"
    if evaluation.versus:
        played = "new games from each seat"
    elif prompts:
        played = "prompts"
    sentences.append(f"The {checkpoint} policy on {settings.episodes} {played}: {'; '.join(evaluation.verdict())}.")
    is_within = evaluation.within_limits and not folder.misses_limits
    stored = {
        "sentences": sentences,
        "checkpoint": folder.checkpoint(checkpoint).path.name,
        "seed": seed,
        "episodes": settings.episodes,
        "gains": {name: asdict(gain) for name, gain in evaluation.gains.items()},
        "costs": {name: asdict(cost) for name, cost in evaluation.costs.items()},
        "within_limits": is_within,
    }
    replace_text(folder.path / VERDICT, json.dumps(stored, indent=2))
    return " ".join(sentences), is_within
