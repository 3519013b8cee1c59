import os
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

import reinforge as rf
from reinforge.tools.video import play
from reinforge.training.settings import EvaluationSettings
from tests.support import command, quick
from tests.toys import Counter


@pytest.fixture(autouse=True)
def _no_display(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER", "MUJOCO_GL"):
        monkeypatch.setenv(name, "")


class Fading(Counter):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return np.full((15, 21, 3), 60 * self.time, np.uint8)


def watch(run, file, episodes=2):
    return play(run.lineup(None), EvaluationSettings(episodes=episodes), file and Path(file), 100)


def test_a_video_has_every_state_of_each_episode_the_last_included():
    run = rf.train(quick(Fading, steps=32))
    assert len(watch(run, "film.gif")) == len(watch(run, "film.mp4")) == 2
    shades = [frame.convert("L").getpixel((3, 3)) for frame in ImageSequence.Iterator(Image.open("film.gif"))]
    assert shades == [0, 60, 120, 180] * 2
    assert imageio_ffmpeg.count_frames_and_secs("film.mp4")[0] == 8


def test_an_env_that_draws_nothing_for_the_dummy_driver_is_not_filmed_black():
    class Highway(Fading):
        def render(self):
            return super().render() * (os.environ["SDL_VIDEODRIVER"] != "dummy")

    run = rf.train(quick(Highway, steps=32))
    watch(rf.Run(run.path, Highway), "film.gif")
    assert max(frame.convert("L").getpixel((3, 3)) for frame in ImageSequence.Iterator(Image.open("film.gif"))) == 180


def test_what_cannot_be_shown_is_an_error_and_leaves_no_file():
    run = rf.train(quick(Fading, steps=32))
    for file, message in [
        (None, "no display.*--video"),
        ("film.avi", ".mp4 or .gif"),
        ("nowhere/film.mp4", "cannot write"),
    ]:
        with pytest.raises(rf.ReinforgeError, match=message):
            watch(run, file)
    with pytest.raises(rf.SettingsError, match="render_mode"):
        watch(rf.train(quick(Counter, steps=32)), "film.mp4")
    assert [it.name for it in Path().iterdir()] == ["runs"]


def test_the_command_films_a_board_game_without_a_display():
    done = command("play", rf.train(quick("classic/tictactoe-v3", steps=32)).path, "--video", "game.mp4")
    assert imageio_ffmpeg.count_frames_and_secs("game.mp4")[0] == int(done.stdout.split()[0]) + 1


def test_a_window_needs_only_a_driver(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    assert watch(rf.train(quick(steps=32)), None, episodes=1)[0].length > 5
