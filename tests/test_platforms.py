import os
import subprocess
import sys

import pytest

import reinforge as rf
from tests.support import ENVIRONMENT, quick


@pytest.mark.slow
def test_the_core_needs_nothing_that_only_linux_has():
    command = [sys.executable, "-m", "tests.elsewhere"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT, timeout=300)
    assert (done.returncode, done.stdout) == (0, "512 captured 2\n"), done.stderr


def test_workers_are_refused_on_other_systems(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(rf.SettingsError, match="workers: needs Linux"):
        rf.Trainer(quick(workers=1))
