"""Runs all workloads at once, over and over, and prints a digest of the bits that they always gave.

It is a program because XLA sizes its pool of threads once per process.

    PYTHONPATH=tests python -m checks.rounds {threads,jit} ROUNDS
"""

import concurrent.futures
import hashlib
import sys
import threading
from typing import Any

import jax
import numpy as np

from checks.workloads import WORKLOADS


def bits(results: Any) -> list[np.ndarray]:
    return [np.asarray(a).view(np.uint32) for a in jax.tree.leaves(results)]


def main(mode: str, rounds: int) -> None:
    arguments = [w.arguments(w.layout.small) for w in WORKLOADS]
    expected = [bits(w.jitted(*arrays)) for w, arrays in zip(WORKLOADS, arguments, strict=True)]

    def compare(i: int, results: Any) -> None:
        same = all(map(np.array_equal, bits(results), expected[i]))
        assert same, f"{WORKLOADS[i].name} gave other bits"

    if mode == "jit":
        together = jax.jit(lambda all: [w.jitted(*a) for w, a in zip(WORKLOADS, all, strict=True)])
        for _ in range(rounds):
            for i, results in enumerate(together(arguments)):
                compare(i, results)
    else:
        start = threading.Barrier(len(WORKLOADS))

        # Pairs of threads go through the workloads together, so each also runs beside itself.
        def work(thread: int) -> None:
            start.wait()
            for turn in range(rounds):
                i = (thread // 2 * 2 + turn) % len(WORKLOADS)
                compare(i, WORKLOADS[i].jitted(*arguments[i]))

        with concurrent.futures.ThreadPoolExecutor(start.parties) as pool:
            list(pool.map(work, range(start.parties)))
    print(hashlib.sha256(b"".join(a.tobytes() for arrays in expected for a in arrays)).hexdigest())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
