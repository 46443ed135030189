"""Results as a Markdown table and as a picture."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.case import OURS

Row = dict[str, Any]

HEADER = (
    "| Work | Ours, ms | Fastest peer, ms | Ratio (quartiles) | Target | Our error | Its error "
    "| Share of limit |\n|---|--:|---|--:|--:|--:|--:|--:|"
)


def _milliseconds(contender: Row) -> str:
    return np.format_float_positional(contender["seconds"] * 1e3, 3, fractional=False, trim="-")


def _error(contender: Row) -> str:
    if contender["error"] is None:
        return ""
    return (
        f"{contender['error']:.0e}".replace("e-0", "e-").replace("0e+00", "0").replace("e+0", "e")
    )


def line(row: Row) -> str:
    ours, peer = row["contenders"][OURS], row["contenders"].get(row.get("peer"))
    cells = [
        row["case"],
        _milliseconds(ours),
        f"{_milliseconds(peer)} {row['peer']}" if peer else "",
        "{:.2f} ({:.2f} to {:.2f})".format(row["ratio"], *row["spread"]) if peer else "",
        f"{row['target']:.2g}" if row["target"] else "",
        _error(ours),
        _error(peer) if peer else "",
        f"{row['share']:.0%} {row['limit']}" if "limit" in row else "",
    ]
    return f"| {' | '.join(cells)} |"


def draw(rows: Sequence[Row], machine: dict[str, Any], path: str) -> None:
    """Time against error, a panel per case. Errors are clipped to the axis."""
    columns = min(len(rows), 4)
    height = math.ceil(len(rows) / columns)
    figure = Figure(figsize=(3.4 * max(columns, 2), 2.1 * height + 1), layout="constrained")
    figure.suptitle(", ".join(f"{key} {value}" for key, value in machine.items()), fontsize=9)
    figure.supxlabel("time, ms (left is faster)")
    figure.supylabel("worst relative error (lower is more exact)")
    names = list(dict.fromkeys(name for row in rows for name in row["contenders"]))
    handles = {}
    for i, row in enumerate(rows):
        panel = figure.add_subplot(height, columns, i + 1, xscale="log", yscale="log")
        errors = []
        results = {name: own for name, own in row["contenders"].items() if own["error"] is not None}
        for name, result in results.items():
            errors.append(min(max(result["error"], 1e-17), 10))
            number = names.index(name)  # There are ten colours.
            marker, size = ("*", 140) if name == OURS else ("osD"[number // 10 % 3], 35)
            handles[name] = panel.scatter(
                result["seconds"] * 1e3, errors[-1], size, f"C{number}", marker=marker
            )
        panel.set_title(textwrap.fill(row["case"], 40), fontsize=8)
        panel.set_ylim(min(*errors, 1e-7) / 10, 100)
        times = [result["seconds"] * 1e3 for result in results.values()]
        panel.set_xlim(min(times) / 3.5, max(times) * 3.5)
        panel.xaxis.set_minor_formatter("")
        panel.tick_params(labelsize=8)
    figure.legend(handles.values(), handles.keys(), loc="outside right upper", fontsize=8)
    figure.savefig(path, dpi=80)
