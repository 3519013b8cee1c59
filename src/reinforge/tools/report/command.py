"""The entry point for reports. It imports the libraries that draw only when it is called."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from reinforge.core import markup
from reinforge.core.errors import SettingsError
from reinforge.core.files import replace_bytes, replace_text
from reinforge.tools.report.extra import need_report_extra
from reinforge.tools.report.groups import read_groups
from reinforge.tools.run import Run


@dataclass(frozen=True)
class Page:
    """A report, which a notebook displays."""

    html: str = field(repr=False)
    path: Path | None

    def _repr_html_(self) -> str:
        # In a frame, the page's styles leave the notebook alone.
        style = "width:100%;height:800px;border:0;background:white"
        return markup.tag("iframe", srcdoc=self.html, sandbox="", style=style, title="Reinforge report")


def report(
    runs: Run | str | Path | Iterable[Run | str | Path], out: str | Path | None = None, *, png: str | Path | None = None
) -> Page:
    """Compares runs, or folders that hold runs, on one HTML page. A notebook displays the result, whose `html` has it.

    The page is written to `out`, and the learning curves to `png`, if these are given.
    """
    need_report_extra()
    from reinforge.tools.report.page import page_of, picture_of

    if isinstance(runs, str) or not isinstance(runs, Iterable):
        runs = [runs]
    paths = [run.path if isinstance(run, Run) else run for run in runs]
    if not paths or not all(isinstance(path, str | Path) for path in paths):
        raise SettingsError(f"runs: should be one or more runs or folders, but is {paths!r:.200}")
    groups = read_groups(paths)
    page = Page(page_of(groups), None if out is None else Path(out))
    if page.path:
        replace_text(page.path, page.html)
    if png is not None:
        replace_bytes(Path(png), picture_of(groups))
    return page
