"""The tools work in a real Jupyter kernel, with code that is defined in its cells."""

from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

import reinforge as rf
from tests.toys import Counter

DEFINITIONS = """
import gymnasium as gym
import prices
import reinforge as rf

prices.PAY = 3.0

class Shop(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, bonus=0, tax=0):
        self.extra = bonus - tax

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, prices.PAY + self.extra, True, False, {}

class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

@rf.register("callback", "noting")
class Noting(rf.Callback):
    def on_iteration(self, trainer, metrics):
        trainer.log("noted", prices.PAY)

gym.register("Shop-v0", entry_point=Shop)
small = {"steps": 32, "num_envs": 2, "engine": "eager", "algorithm": {"rollout_length": 8, "epochs": 1}}
"""
SWEEP = """
ranking = rf.sweep("Shop-v0", wrappers=[Doubled], callbacks=["noting"], workers=1, out="plain", episodes=1, **small)
assert ranking.best.scores == [6]
assert rf.Run(ranking.best.folder / "seed-0").evaluate(1).returns == [6]
ranking
"""


def outputs_of(*sources):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    kernel = AsyncKernelManager(ip="127.0.0.1")
    NotebookClient(notebook, km=kernel, timeout=300).execute(cleanup_kc=True)
    return [[it["data"]["text/html"] for it in cell.outputs if "data" in it] for cell in notebook.cells]


@pytest.mark.slow
def test_a_notebook_checks_trains_reports_and_sweeps_what_its_cells_define():
    Path("prices.py").write_text("PAY = 1.0")
    cells = DEFINITIONS, "rf.check(Shop, steps=9)", "run = rf.train(Shop, **small)", "rf.report(run)", SWEEP
    _, (checked,), (bar,), (report,), (ranking,) = outputs_of(*cells)
    assert "<p>No problem found in 9 steps.</p>" in checked
    assert '<progress value="32" max="32"' in bar
    assert report.startswith('<iframe srcdoc="&lt;!doctype html&gt;')
    assert ("trial-000</td>" in ranking, ranking.count("<img")) == (True, 1)


def test_a_check_shows_an_envs_error_as_text():
    class Broken(Counter):
        def step(self, action):
            raise ValueError("<script>")

    shown = rf.check(Broken)._repr_html_()
    assert ("<script>" in shown, "ValueError: &lt;script&gt;" in shown) == (False, True)
    with pytest.raises(rf.SettingsError, match="steps: should be greater"):
        rf.check(Counter, steps=0)
