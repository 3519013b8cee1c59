"""Records a video of an env, in whichever process the env runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reinforge.core.extras import need
from reinforge.spaces import SpaceViolation

ENCODINGS: dict[str, dict[str, Any]] = {
    ".mp4": {"output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]},
    ".gif": {
        "codec": "gif",
        "pix_fmt_out": "pal8",
        "quality": None,
        "output_params": ["-vf", "split[a][b];[a]palettegen[p];[b][p]paletteuse"],
    },
}
HOOKED = "step", "reset", "close"
"""The methods of an env that a camera replaces."""


def is_hook(method: Any) -> bool:
    """Returns whether a camera has put this in the place of an env's own method."""
    return getattr(method, "__module__", None) == __name__


@dataclass
class Camera:
    """A hook that records an env's frames to a video file.

    It takes a frame before each step, and also before each reset, which would otherwise hide how the episode ended.
    """

    file: Path
    _encoder: Any = None

    def __call__(self, env: Any) -> Any:
        step = env.step
        reset = env.reset
        close = getattr(env, "close", lambda: None)

        def film_then_step(action: Any) -> Any:
            # A turn-based env is stepped with None to skip a finished agent, which changes nothing on the screen.
            if action is not None:
                self._shoot(env)
            return step(action)

        def film_then_reset(*arguments: Any, **keywords: Any) -> Any:
            if self._encoder is not None:
                self._shoot(env)
            return reset(*arguments, **keywords)

        def finish_then_close() -> None:
            if self._encoder is not None:
                self._encoder.close()
            close()

        env.step = film_then_step
        env.reset = film_then_reset
        env.close = finish_then_close
        return env

    def _shoot(self, env: Any) -> None:
        frame = np.asarray(env.render())
        # A vector env gives a picture for each of its envs.
        if frame.ndim == 4:
            frame = frame[0]
        if frame.ndim != 3 or frame.shape[2] < 3:
            raise SpaceViolation(
                "with render_mode='rgb_array', the env's render() should return a picture [height, width, 3]"
            )
        if frame.dtype.kind == "f" and frame.max() <= 1:
            frame = frame * 255
        height, width, _ = frame.shape
        size = (width, height)
        if self._encoder is None:
            self._size = size
            rate = getattr(env, "metadata", {}).get("render_fps", 30)
            self._encoder = need("imageio_ffmpeg", "video", "--video").write_frames(
                str(self.file), self._size, fps=rate, macro_block_size=1, **ENCODINGS[self.file.suffix.lower()]
            )
            self._encoder.send(None)
        if size != self._size:
            raise SpaceViolation(f"the env's pictures changed their size from {self._size} to {size}")
        self._encoder.send(np.ascontiguousarray(frame[..., :3], np.uint8))
