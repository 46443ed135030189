"""Times jaxops15 beside plain JAX, PyTorch, SciPy and others, on JAX's default device."""

import argparse
import json
import pathlib
import re

from tqdm import tqdm

from benchmarks import report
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
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")

    worker = Worker()
    names = [name for name in worker.cases if re.search(options.only, name)]
    if not names:
        parser.error(f"no row matches {options.only!r}; see --list")
    if options.list:
        print(*names, sep="\n")
        return

    print(worker.machine, report.HEADER, sep="\n\n", flush=True)
    rows = []
    for name in (progress := tqdm(names, leave=False)):
        progress.set_description(name)
        rows.append(worker.measure(name, options.rounds, options.patience))
        progress.write(report.line(rows[-1]))
        results = json.dumps({"machine": worker.machine, "rows": rows}, indent=1)
        pathlib.Path(options.json).write_text(results)
    print()
    for row in rows:
        for peer, reason in row["absent"].items():
            print(f"{row['case']}: left out {peer}: {reason}")
    report.draw(rows, worker.machine, options.picture)
    print(f"saved {options.json} and {options.picture}")


if __name__ == "__main__":
    main()
