"""The result of a comparison, as text, as JSON and as a page."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from reinforge.core import markup
from reinforge.core.files import replace_text, writing
from reinforge.tools.compare.outcomes import Outcomes, Table
from reinforge.tools.compare.page import page_of, sections_of


def _lines(table: Table) -> Iterator[str]:
    head, rows = table
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    for row in (head, *rows):
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


class Comparison(Outcomes):
    """What `compare` has found. It prints as tables, and a notebook displays it with plots."""

    def __repr__(self) -> str:
        tables = [self.summary_table(), self.differences_table(), self.worst_table(), self.infos_table()]
        paragraphs = [[*self.headline, self.setting], *(_lines(table) for table in tables if table[1]), self.notes]
        return "\n\n".join(filter(None, map("\n".join, paragraphs)))

    def _repr_html_(self) -> str:
        return markup.block(*sections_of(self))

    def save(self, path: str | Path) -> Path:
        """Writes one HTML page that needs no other file, and returns its path."""
        path = Path(path)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, page_of(self))
        return path

    def as_json(self) -> dict[str, Any]:
        """Returns the results as plain data."""
        players = {
            name: {
                "mean": own.mean,
                "interval": own.interval,
                "within_limits": own.within_limits,
                "scores": own.scores.tolist(),
                "totals": {info: float(sums.mean()) for info, sums in own.totals.items()},
                "costs": {cost: list(map(asdict, seeds)) for cost, seeds in own.costs.items()},
            }
            for name, own in self.players.items()
        }
        differences = {
            first: {second: asdict(self.difference(first, second)) for second in players if second != first}
            for first in players
        }
        facts = {name: getattr(self, name) for name in ("headline", "env", "episodes", "seed", "metric", "notes")}
        return facts | {"players": players, "differences": differences}
