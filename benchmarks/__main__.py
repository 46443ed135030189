"""Times jaxops15 beside plain JAX, PyTorch, SciPy and others, on JAX's default device."""

import argparse
import json
import pathlib
import re
import sys

from tqdm import tqdm

from benchmarks import page, report
from benchmarks.worker import Worker


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--list", action="store_true", help="only name the rows")
    parser.add_argument("--rounds", type=int, default=9, help="turns per contender (default 9)")
    parser.add_argument(
        "--patience", type=float, default=20, help="seconds for a peer's first call (default 20)"
    )
    parser.add_argument("--json", default="benchmark.json", help="where the results go")
    parser.add_argument("--picture", default="benchmark.png", help="where time against error goes")
    parser.add_argument("--drawn", default="", help="a regular expression for the picture's rows")
    parser.add_argument(
        "--page", type=pathlib.Path, help="run this Markdown page's rows, and rewrite their figures"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    if options.page and not options.page.is_file():
        parser.error(f"--page must be a file, which {options.page} is not")

    shown = page.peers(options.page) if options.page else {}
    worker = Worker()
    names = [n for n in (shown if options.page else worker.cases) if re.search(options.only, n)]
    if not names:
        parser.error(f"no row matches {options.only!r}; see --list")
    if options.list:
        print(*names, sep="\n")
        return
    if not any(re.search(options.drawn, name) for name in names):
        parser.error(f"no row that would run matches --drawn {options.drawn!r}")

    # A row that compares us with one program exists only where that is installed.
    unknown = [name for name in names if name not in worker.cases]
    for name in unknown:
        print(f"{name}: no such row on this machine, so the page keeps its figures")
    print(worker.machine, report.HEADER, sep="\n\n", flush=True)
    rows = []
    for name in (progress := tqdm([n for n in names if n not in unknown], leave=False)):
        progress.set_description(name)
        rows.append(worker.measure(name, options.rounds, options.patience))
        progress.write(report.line(rows[-1]))
        results = json.dumps({"machine": worker.machine, "rows": rows}, indent=1)
        pathlib.Path(options.json).write_text(results)
        if options.page:
            page.rewrite(options.page, rows[-1])
        if (peer := shown.get(name)) and peer not in rows[-1]["contenders"]:
            progress.write(f"{name}: the page showed {peer}, which did not run")
    print()
    for row in rows:
        for peer, reason in row["absent"].items():
            print(f"{row['case']}: left out {peer}: {reason}")
    if drawn := [row for row in rows if re.search(options.drawn, row["case"])]:
        report.draw(drawn, worker.machine, options.picture)
        print(f"saved {options.json} and {options.picture}")
    if unknown:
        sys.exit("not measured: " + "; ".join(unknown))


if __name__ == "__main__":
    main()
