"""Small pieces of HTML for `_repr_html_`. Any text that is not already `Html` is escaped."""

import base64
import html
import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# Users' text is never parsed as mathematics.
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 11}
_LONGEST_LABEL = 28


class Html(str):
    """Text that is markup already."""


def escaped(value: object) -> Html:
    """Returns markup as it is, and any other value as text."""
    return value if isinstance(value, Html) else Html(html.escape(str(value)))


def tag(name: str, *content: object, **attributes: object) -> Html:
    """Returns an element with this content. `class_` stands for `class`."""
    written = "".join(f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    return Html(f"<{name}{written}>{''.join(map(escaped, content))}</{name}>")


def table(head: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    """Returns a table, which has no header if `head` is empty."""

    def line(kind: str, cells: Sequence[object]) -> Html:
        return tag("tr", *(tag(kind, cell, style="text-align:left") for cell in cells))

    return tag(
        "table", tag("thead", line("th", head) if head else ""), tag("tbody", *(line("td", row) for row in rows))
    )


def image(figure: Any, description: str) -> Html:
    """Returns a Matplotlib figure as an inline PNG. An SVG's style sheet would apply to the whole notebook."""
    content = io.BytesIO()
    # Users' text may have glyphs that the font lacks.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(content, format="png", dpi=100)
    source = base64.b64encode(content.getvalue()).decode()
    return Html(f'<img src="data:image/png;base64,{source}" alt="{html.escape(description)}" style="max-width:100%">')


def shortened(label: str) -> str:
    """Returns a label that leaves room for its chart."""
    return label if len(label) <= _LONGEST_LABEL else f"…{label[1 - _LONGEST_LABEL :]}"


def plot(draw: Callable[[Any], None], description: str) -> Html:
    """Lets `draw` fill a Matplotlib figure, and returns that as an image, or else what to install."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        return tag("p", f"Install Reinforge's `report` extra to see {description}.")
    with matplotlib.rc_context(_STYLE):
        figure = Figure(layout="constrained")
        draw(figure)
        return image(figure, description)


def histograms(samples: Mapping[str, ArrayLike], quantity: str) -> Html:
    """Returns a histogram of each sample of episodes, one below the other on the same scale."""

    def draw(figure: Any) -> None:
        figure.set_size_inches(10, 0.7 + 1.1 * len(samples))
        grid = figure.subplots(len(samples), sharex=True, sharey=True, squeeze=False)[:, 0]
        # Rounding errors alone would give a range too narrow to divide.
        arrays = [np.asarray(values, np.float32).astype(float) for values in samples.values()]
        edges = np.histogram_bin_edges(np.concatenate(arrays), 31)
        for row, (axes, name, values) in enumerate(zip(grid, samples, arrays, strict=True)):
            axes.hist(values, edges, weights=np.full(len(values), 100 / len(values)), color=f"C{row}", rwidth=0.9)
            axes.axvline(values.mean(), color="black", linestyle="--", linewidth=1)
            axes.set_ylabel(shortened(name), rotation=0, ha="right", va="center")
            axes.yaxis.set_major_formatter("{x:g}%")
        grid[-1].set_xlabel(f"{quantity} of an episode (dashed: the mean)")

    return plot(draw, "the distribution over episodes")


def block(*parts: object) -> Html:
    """Returns the parts below each other, with each text as a paragraph. This is what `_repr_html_` returns."""
    content = [part if isinstance(part, Html) else tag("p", part) for part in parts]
    # Jupyter would otherwise set what stands between two dollar signs as mathematics.
    return tag("div", *content, class_="tex2jax_ignore mathjax_ignore")
