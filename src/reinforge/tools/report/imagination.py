"""Draws what a world model has imagined beside what then happened."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from reinforge.core.errors import CheckpointError
from reinforge.policy.networks.cnn import image_sides
from reinforge.spaces.leaves import Array
from reinforge.storage.folder import RunFolder
from reinforge.tools.report.charts import COLOURS

_PREVIEW = "preview._extra_state"
_MOST_CURVES = 12
_MOST_FRAMES = 10
_COLUMNS = 4
_WIDTH = 11


def previews_of(run: Path) -> dict[str, Mapping[str, Any]]:
    """Returns each policy's preview in the run's latest checkpoint, if it has one."""
    folder = RunFolder(run)
    try:
        learners = folder.reading(lambda: folder.checkpoint("latest").read("training"))["learners"][0]
    except CheckpointError:  # A run may have metrics and no checkpoint yet.
        return {}
    return {name: state["objective"][_PREVIEW] for name, state in learners.items() if state["objective"].get(_PREVIEW)}


def _in_colour(frame: Array) -> Array:
    """Returns an image [height, width, channels] as RGB. Planes other than three get a colour each."""
    channels = frame.shape[-1]
    if channels in (1, 3):
        return np.broadcast_to(frame, (*frame.shape[:2], 3)).clip(0, 1)
    palette = np.array([to_rgb(COLOURS[plane % len(COLOURS)]) for plane in range(channels)])
    coloured: Array = (frame @ palette).clip(0, 1)
    return coloured


def _frames(name: str, pair: Array, seen: int) -> Figure:
    steps = range(0, pair.shape[1], math.ceil(pair.shape[1] / _MOST_FRAMES))
    figure = Figure((_WIDTH * max(len(steps), 3) / _MOST_FRAMES, 2.9), layout="constrained")
    figure.suptitle(name, fontsize=11)
    grid = figure.subplots(2, len(steps), squeeze=False)
    for row, frames, label in zip(grid, pair, ("happened", "model"), strict=True):
        row[0].set_ylabel(label)
        for axes, step in zip(row, steps, strict=True):
            axes.imshow(_in_colour(frames[step]), interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    for axes, step in zip(grid[1], steps, strict=True):
        axes.set_xlabel(f"{step}, {'seen' if step < seen else 'imagined'}", fontsize=9)
    return figure


def _curves(vectors: Mapping[str, Array], seen: int) -> Figure:
    curves = []
    for name, pair in vectors.items():
        numbers = pair.reshape(*pair.shape[:2], -1)
        for index in range(min(numbers.shape[2], _MOST_CURVES)):
            curves.append((index, f"{name}[{index}]" if pair.ndim > 2 else name, numbers[..., index]))
    # If there are too many, every leaf shows its first numbers.
    last = sorted(index for index, _, _ in curves)[:_MOST_CURVES][-1]
    curves = [curve for curve in curves if curve[0] <= last][:_MOST_CURVES]
    rows = math.ceil(len(curves) / _COLUMNS)
    figure = Figure((_WIDTH, 2.2 * rows + 0.4), layout="constrained")
    for place, (_, title, (real, imagined)) in enumerate(curves, 1):
        axes = figure.add_subplot(rows, _COLUMNS, place, title=title, xlabel="step")
        axes.axvspan(0, min(seen, len(real)) - 1, color="0.9", label="seen")
        axes.plot(real, color="black", marker=".", label="happened")
        axes.plot(imagined, color=COLOURS[1], marker=".", label="model")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def figures_of(preview: Mapping[str, Any]) -> Iterator[Figure]:
    """Yields frames for each image or grid of planes, and curves for the other leaves."""
    vectors = {}
    for name, stored in preview["leaves"].items():
        pair = np.asarray(stored)
        is_grid = pair.ndim == 5 and pair[0].min() >= 0 and pair[0].max() <= 1
        if name in preview["images"]:
            yield _frames(name, pair, preview["seen"])
        elif is_grid:
            channels_last, _ = image_sides(pair.shape[2:])
            yield _frames(name, pair if channels_last else np.moveaxis(pair, 2, -1), preview["seen"])
        else:
            vectors[name] = pair
    if vectors:
        yield _curves(vectors, preview["seen"])
