"""EnvPool is too large to install for the tests, so a stand-in has what the library uses of it."""

from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

import reinforge as rf
from reinforge.core.seeding import derive_seed
from reinforge.envs import EnvSource
from tests.envs.test_untidy import Batch
from tests.support import command, quick


class Spec(dict):
    gen_config = dict


class EnvPoolMixin(Batch):
    def __init__(self, spec):
        super().__init__("NextStep", "NextStep")
        self.spec = self.config = spec

    def reset(self, *, options=None):
        return super().reset()[0] + self.config["seed"] % 1000, {}

    def render(self):
        return np.zeros((2, 16, 16, 3), np.uint8)


def pool(seed=42, render_mode=None):
    return EnvPoolMixin(Spec(seed=seed))


@pytest.mark.parametrize(("arguments", "seed"), [({}, derive_seed(3, 0)), ({"seed": 7}, 7)])
def test_a_pool_gets_the_runs_seed_unless_it_has_its_own(arguments, seed):
    assert EnvSource(pool, arguments).open(2, 3).start().ready[0].columns["observation"][0] == seed % 1000


def test_a_pool_is_filmed(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    assert command("play", rf.train(quick(pool, steps=32)).path, "--video", "film.mp4").returncode == 0
    assert Path("film.mp4").stat().st_size
    assert imageio_ffmpeg.count_frames_and_secs("film.mp4")[0] == 6
