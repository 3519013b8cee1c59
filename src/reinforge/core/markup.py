"""Small pieces of HTML for `_repr_html_`. Any text that is not already `Html` is escaped."""

import base64
import html
import io
import warnings
from collections.abc import Iterable, Sequence
from typing import Any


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


def block(*parts: object) -> Html:
    """Returns the parts below each other, with each text as a paragraph. This is what `_repr_html_` returns."""
    content = [part if isinstance(part, Html) else tag("p", part) for part in parts]
    # Jupyter would otherwise set what stands between two dollar signs as mathematics.
    return tag("div", *content, class_="tex2jax_ignore mathjax_ignore")
