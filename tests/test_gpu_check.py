"""The GPU's check and benchmark run outside CI, so this shows that their parts work."""

import sys
from itertools import islice
from pathlib import Path

import pytest
import torch

from benchmarks import plain_ppo
from reinforge.presets.tensor_envs import CartPole
from scripts.gpu_check import ROOT, SECONDS_TO_STOP, Step, checks, installing, run_all


def test_the_time_limits_add_up_to_under_ten_minutes_and_every_file_has_a_step():
    stages = installing(Path("wheels")) + checks("cuda")
    assert sum(max(step.seconds for step in steps) + SECONDS_TO_STOP for steps in stages) < 600
    files = {path.relative_to(ROOT).as_posix() for path in (ROOT / "tests/gpu").glob("test_*.py")}
    assert files and files <= {word for steps in stages for step in steps for word in step.arguments}


@pytest.mark.slow
def test_the_check_goes_on_after_a_failure_and_after_a_step_that_hangs(capsys):
    steps = [
        Step("fails", 30, ["-c", "raise ValueError('the cause')"]),
        Step("hangs", 0.2, ["-c", "import time; time.sleep(30)"]),
        Step("passes", 30, ["-c", "import os; print(os.environ['GPU_CHECK_DEVICE'])"]),
    ]
    assert run_all([steps[:2], steps[2:]], sys.executable, "cpu", Path("logs")) == ["fails", "hangs"]
    shown = capsys.readouterr().out
    assert "the cause" in shown and "hangs: TIMED OUT" in shown
    assert Path("logs/passes.log").read_text().strip() == "cpu"


class PaysForUpright(CartPole):
    def transition(self, state, action, noise):
        following, _, fell = super().transition(state, action, noise)
        return following, -fell.float(), fell


@pytest.mark.slow
def test_the_baseline_learns():
    torch.manual_seed(0)
    rows = list(islice(plain_ppo.iterations(PaysForUpright, 64, "cpu", 32, 256, 4), 8))
    assert rows[-1][0] == 8 * 64 * 32
    assert rows[-1][1] > rows[0][1] / 2
