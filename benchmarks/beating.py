"""The entries of the scores table that have a rule to beat, a limit to keep, a teacher or demonstrations."""

import json
import time

import numpy as np
from studies import train

import reinforge as rf
from reinforge.presets.envs import swing

EPISODES = 50
# No evaluation during training uses this seed, so these episodes have not picked a checkpoint.
SEED = 1


def plant(folder, seed):
    """The figures of the run's own verdict, which has 200 new episodes."""
    began = time.perf_counter()
    run = train("run", folder, seed, rf.preset("ppo-plant"))
    seconds = time.perf_counter() - began
    verdict = json.loads((run.path / "verdict.json").read_text())
    gain = verdict["gains"]["rule"]
    figures = {"gain over the rule": gain["mean"], "low end of its interval": gain["interval"][0]}
    return figures | {"overload": verdict["costs"]["overload"]["mean"], "seconds": seconds}, None


def speed_limit(name):
    def study(folder, seed):
        result = train("run", folder, seed, rf.preset(name)).evaluate(EPISODES, seed=SEED)
        return {"": result.mean_return, "cost": result.costs["cost"].mean}, None

    return study


def student(folder, seed, teacher=None):
    """All seeds learn from the run of `ppo-hopper` with seed 0, which is trained unless `teacher` names it."""
    teacher = teacher or train("teacher", folder, 0, rf.preset("ppo-hopper")).path
    began = time.perf_counter()
    run = train("run", folder, seed, rf.preset("dagger-hopper", teacher=teacher))
    seconds = time.perf_counter() - began
    own = run.evaluate(EPISODES, seed=SEED).mean_return
    theirs = rf.evaluate(teacher, episodes=EPISODES, seed=SEED).mean_return
    return {"": own, "% of its teacher": 100 * own / theirs, "seconds": seconds}, None


def demonstrations(folder, seed):
    """The percentage of episodes that reach the flag, which are the only ones with a return above 0."""
    preset = rf.preset("sac-demos-mountaincar")
    (shown,) = rf.record(swing, folder / "data", preset.env, episodes=10, seed=seed)
    figures = {}
    for name, dataset in {"": shown, "without them": None}.items():
        returns = train(f"run{len(figures)}", folder, seed, preset, dataset=dataset).evaluate(EPISODES).returns
        figures[name] = 100 * float(np.mean(np.array(returns) > 0))
    return figures, None
