"""Shows a player at work, in a window or as a video."""

import ctypes.util
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from reinforge.core.errors import ReinforgeError, SettingsError
from reinforge.core.extras import need
from reinforge.core.files import move
from reinforge.core.machine import require_room
from reinforge.core.seeding import derive_seed
from reinforge.envs import Episode
from reinforge.envs.camera import ENCODINGS, Camera
from reinforge.tools.lineup import Lineup
from reinforge.training.settings import EvaluationSettings


@contextmanager
def _written_whole(file: Path) -> Iterator[Path]:
    """Yields a temporary file to write, which is renamed to `file` only if writing succeeds."""
    need("imageio_ffmpeg", "video", "--video")
    partial = file.absolute().with_name(f".partial{os.getpid()}{file.suffix}")
    try:
        partial.touch()
        try:
            yield partial
        finally:
            # On a full disk, ffmpeg either leaves half a video without an error, or fails in a way that blames the env.
            require_room(partial.parent, 1)
        move(partial, file)
    except OSError as error:
        raise ReinforgeError(f"cannot write {file}: {error.strerror or error}.") from None
    finally:
        partial.unlink(missing_ok=True)


def _prepare_display(video: Path | None) -> None:
    headless = sys.platform == "linux" and not any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"))
    )
    if video is None and headless:
        raise SettingsError("there is no display to open a window on. Write a file with --video FILE.mp4")
    if video is not None and video.suffix.lower() not in ENCODINGS:
        raise SettingsError(f"--video: {video} should end in .mp4 or .gif")
    if headless:
        # With the driver `dummy`, highway-env draws nothing, and its video would be black.
        os.environ["SDL_VIDEODRIVER"] = "offscreen"
        os.environ.setdefault("MUJOCO_GL", "osmesa" if ctypes.util.find_library("OSMesa") else "egl")


def play(lineup: Lineup, settings: EvaluationSettings, video: Path | None, most_steps: int) -> list[Episode]:
    """Plays one env in a window, or into the file `video`, and returns the episodes that ended."""
    _prepare_display(video)
    rendering = settings.env_args | {"render_mode": "rgb_array" if video else "human"}
    seed = derive_seed(lineup.experiment.seed, "playing")
    episodes = []
    with ExitStack() as resources:
        camera = None
        if video:
            camera = Camera(resources.enter_context(_written_whole(video)))
        config = lineup.config(settings.changed(env_args=rendering))
        config.host.source = replace(config.host.source, observer=camera)
        runner = resources.enter_context(config.play(lineup.policies, seed, 1))
        for _ in range(most_steps):
            episodes += [episode for episode in runner.collect(1).episodes if episode.world == 0]
            if len(episodes) >= settings.episodes:
                break
    return episodes
