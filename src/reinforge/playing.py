"""Watching a run's policy, in a window or as a video."""

import ctypes.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reinforge.envs import Episode
from reinforge.errors import EnvError, ReinforgeError, SettingsError
from reinforge.evaluation import cast
from reinforge.experiment import EvaluationSettings, Experiment
from reinforge.extras import need
from reinforge.global_randomness import GlobalRandomness
from reinforge.policy import Policy
from reinforge.runner import Runner
from reinforge.seeding import derive_seed

_ENCODINGS: dict[str, dict[str, Any]] = {
    ".mp4": {"output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]},
    ".gif": {
        "codec": "gif",
        "pix_fmt_out": "pal8",
        "quality": None,
        "output_params": ["-vf", "split[a][b];[a]palettegen[p];[b][p]paletteuse"],
    },
}


class _Camera:
    """Films an env after each step, and before each reset, which would otherwise hide how an episode ended."""

    def __init__(self, make: Callable[[], Any], file: Path) -> None:
        self._make, self._file = make, file
        self._ffmpeg = need("imageio_ffmpeg", "video", "--video")
        self._partial = file.absolute().with_name(f".partial{os.getpid()}{file.suffix}")
        self._encoder: Any = None

    def make_env(self) -> Any:
        env = self._env = self._make()
        reset = env.reset

        def film_then_reset(*arguments: Any, **keywords: Any) -> Any:
            if self._encoder is not None:
                self.shoot()
            return reset(*arguments, **keywords)

        env.reset = film_then_reset
        return env

    def shoot(self) -> None:
        try:
            frame = np.asarray(self._env.render())
        except Exception as error:
            raise EnvError(f"rendering raised {type(error).__name__}: {error}") from error
        # A vector env gives a picture for each of its envs.
        frame = frame[0] if frame.ndim == 4 else frame
        if frame.ndim != 3 or frame.shape[2] < 3:
            raise EnvError(
                "with render_mode='rgb_array', the env's render() should return a picture [height, width, 3]."
            )
        if self._encoder is None:
            self._size, rate = frame.shape[1::-1], getattr(self._env, "metadata", {}).get("render_fps", 30)
            encoding = _ENCODINGS[self._file.suffix.lower()]
            self._encoder = self._ffmpeg.write_frames(
                str(self._partial), self._size, fps=rate, macro_block_size=1, **encoding
            )
            self._encoder.send(None)
        if frame.shape[1::-1] != self._size:
            raise EnvError(f"the env's pictures changed their size from {self._size} to {frame.shape[1::-1]}.")
        self._encoder.send(np.ascontiguousarray(frame[..., :3], np.uint8))

    @contextmanager
    def rolling(self) -> Iterator[None]:
        try:
            self._partial.touch()
            try:
                yield
            finally:
                if self._encoder is not None:
                    self._encoder.close()
            self._partial.replace(self._file)
        except OSError as error:
            raise ReinforgeError(f"cannot write {self._file}: {error.strerror or error}.") from None
        finally:
            self._partial.unlink(missing_ok=True)


def _prepare_display(video: Path | None) -> None:
    headless = sys.platform == "linux" and not any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"))
    )
    if video is None and headless:
        raise SettingsError("there is no display to open a window on. Write a file with --video FILE.mp4")
    if video is not None and video.suffix.lower() not in _ENCODINGS:
        raise SettingsError(f"--video: {video} should end in .mp4 or .gif")
    if headless:
        os.environ["SDL_VIDEODRIVER"] = "dummy"
        os.environ.setdefault("MUJOCO_GL", "osmesa" if ctypes.util.find_library("OSMesa") else "egl")


def play(
    experiment: Experiment,
    settings: EvaluationSettings,
    policies: Mapping[str, Policy],
    video: Path | None,
    most_steps: int,
) -> list[Episode]:
    _prepare_display(video)
    source = experiment.source({"render_mode": "rgb_array" if video else "human"})
    camera = _Camera(source.make, video) if video else None
    if camera:
        source = replace(source, env=camera.make_env, arguments={})
    seed, episodes = derive_seed(experiment.seed, "playing"), []
    with GlobalRandomness(seed), camera.rolling() if camera else nullcontext(), closing(source.open(1, seed)) as env:
        runner = Runner(env, cast(experiment, env, policies, settings.explore, seed))
        for _ in range(most_steps):
            if camera:
                camera.shoot()
            episodes += [episode for episode in runner.collect(1).episodes if episode.world == 0]
            if len(episodes) >= settings.episodes:
                break
    return episodes
