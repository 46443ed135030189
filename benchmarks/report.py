"""Results as a Markdown table and as a picture."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from benchmarks.case import OURS

Row = dict[str, Any]

HEADER = (
    "| Work | Ours, ms | Fastest peer, ms | Ratio (quartiles) | Target | Our error | Its error "
    "| Share of limit |\n|---|--:|---|--:|--:|--:|--:|--:|"
)

# Ten dark colours and then ten light ones. With nine markers, 180 peers all look different.
_COLOURS = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])
_MARKERS = "os^DvPX<>"
# In inches, and how many letters of a title surely fit in one.
_PANEL_WIDTH, _LETTERS_PER_INCH = 3.4, 11


def _milliseconds(contender: Row) -> str:
    return np.format_float_positional(contender["seconds"] * 1e3, 3, fractional=False, trim="-")


def _error(contender: Row) -> str:
    if contender["error"] is None:
        return ""
    return (
        f"{contender['error']:.0e}".replace("e-0", "e-").replace("0e+00", "0").replace("e+0", "e")
    )


def cells(row: Row) -> dict[str, str]:
    """By the titles of their columns."""
    ours, peer = row["contenders"][OURS], row["contenders"].get(row.get("peer"))
    texts = [
        row["case"],
        _milliseconds(ours),
        f"{_milliseconds(peer)} {row['peer']}" if peer else "",
        "{:.2f} ({:.2f} to {:.2f})".format(row["ratio"], *row["spread"]) if peer else "",
        f"{row['target']:.2g}" if row["target"] else "",
        _error(ours),
        _error(peer) if peer else "",
        f"{row['share']:.0%} {row['limit']}" if "limit" in row else "",
    ]
    return dict(zip(split(HEADER.partition("\n")[0]), texts, strict=True))


def split(text: str) -> list[str]:
    """The cells of a line of a table."""
    return [cell.strip() for cell in text.strip().split("|")[1:-1]]


def join(texts: Iterable[str]) -> str:
    return f"| {' | '.join(texts)} |"


def line(row: Row) -> str:
    return join(cells(row).values())


def _styles(rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """A colour and a marker for each contender, which it keeps in every panel."""
    peers = dict.fromkeys(name for row in rows for name in _drawn(row) if name != OURS)
    styles = {OURS: {"color": "black", "marker": "*", "s": 150}}
    for i, name in enumerate(peers):
        colour, marker = _COLOURS[i % len(_COLOURS)], _MARKERS[i % len(_MARKERS)]
        styles[name] = {"color": colour, "marker": marker, "s": 50, "ec": "black", "lw": 0.4}
    return styles


def _drawn(row: Row) -> dict[str, Row]:
    """A contender that times itself returns no result, and so has no error."""
    return {name: own for name, own in row["contenders"].items() if own["error"] is not None}


def draw(rows: Sequence[Row], machine: dict[str, Any], path: str) -> None:
    """Time against error, a panel per case. Errors are clipped to the axis."""
    styles = _styles(rows)
    columns = min(len(rows), 4)
    height = math.ceil(len(rows) / columns)
    width = _PANEL_WIDTH * max(columns, 2)
    legend_columns = 3 * max(columns, 2) // 2
    legend_height = 0.2 * math.ceil(len(styles) / legend_columns)
    figure = Figure(figsize=(width, 2.2 * height + 1 + legend_height), layout="constrained")
    # The legend has a strip of its own, so it can cover no title.
    grid = figure.add_gridspec(2, height_ratios=(2.2 * height + 0.8, legend_height + 0.2))
    panels, strip = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    title = ", ".join(f"{key} {value}" for key, value in machine.items())
    panels.suptitle(textwrap.fill(title, int(_LETTERS_PER_INCH * width)), fontsize=9)
    panels.supxlabel("time, ms (left is faster)", fontsize=10)
    panels.supylabel("worst relative error (lower is more exact)", fontsize=10)
    handles = {}
    for i, row in enumerate(rows):
        panel = panels.add_subplot(height, columns, i + 1, xscale="log", yscale="log")
        times, errors = [], []
        for name, result in _drawn(row).items():
            times.append(result["seconds"] * 1e3)
            errors.append(min(max(result["error"], 1e-17), 10))
            handles[name] = panel.scatter(times[-1], errors[-1], **styles[name])
        letters = int(_LETTERS_PER_INCH * _PANEL_WIDTH)
        panel.set_title(textwrap.fill(row["case"], letters), fontsize=9)
        panel.set_ylim(min(*errors, 1e-7) / 10, 100)
        panel.set_xlim(min(times) / 3.5, max(times) * 3.5)
        panel.xaxis.set_minor_formatter("")
        panel.tick_params(labelsize=8)
    strip.legend(handles.values(), handles.keys(), loc="center", ncols=legend_columns, fontsize=9)
    figure.savefig(path, dpi=80, bbox_inches="tight")
