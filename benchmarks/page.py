"""Finds the benchmark's rows in a Markdown page, and rewrites their figures.

A table of figures starts with the same two columns as the report's, and may have any of its others.
"""

import pathlib
import re
from collections.abc import Iterator, Sequence

from benchmarks import report

_FIRST_COLUMNS = ["Work", "Ours, ms"]
_PEER = "Fastest peer, ms"


def _rows(lines: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's place among the lines, and its cells by the titles of their columns."""
    titles: list[str] = []
    for place, line in enumerate(lines):
        cells = report.split(line)
        if not line.startswith("|"):
            titles = []
        elif cells[: len(_FIRST_COLUMNS)] == _FIRST_COLUMNS:
            titles = cells
        elif titles and not line.startswith("|-"):
            if len(cells) != len(titles):
                raise ValueError(f"line {place + 1} has {len(cells)} cells, not {len(titles)}")
            yield place, dict(zip(titles, cells, strict=True))


def peers(page: pathlib.Path) -> dict[str, str]:
    """The page's rows in order, each with the name of the peer that it shows."""
    rows = _rows(page.read_text("utf-8").splitlines())
    return {cells["Work"]: re.sub(r"^[\d.]+ ", "", cells.get(_PEER, "")) for _, cells in rows}


def rewrite(page: pathlib.Path, row: report.Row) -> None:
    """It reads the page again, so that its prose may be edited during a long run."""
    lines, measured = page.read_text("utf-8").splitlines(), report.cells(row)
    for place, cells in _rows(lines):
        if cells["Work"] == row["case"]:
            lines[place] = report.join(measured[title] for title in cells)
    page.write_text("\n".join(lines) + "\n", "utf-8")
