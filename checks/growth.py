"""Prints how time grows from the benchmark's sizes to ten times the work. It needs a quiet machine.

PYTHONPATH=tests python -m checks.growth [--small]
"""

import argparse
import timeit

import jax

from checks.workloads import WORKLOADS, Workload

REPEATS = 5


def seconds(workload: Workload, n: int) -> float:
    """The least of a few calls, so that neither compiling nor a neighbour counts."""
    arguments = workload.arguments(n)
    timer = timeit.Timer(lambda: jax.block_until_ready(workload.jitted(*arguments)))
    return min(timer.repeat(REPEATS, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="start from tiny sizes instead")
    small = parser.parse_args().small
    print("| Workload | n | ms | Larger n | ms | Work ratio | Time ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for workload in WORKLOADS:
        n = workload.layout.small if small else workload.layout.large
        larger = workload.tenfold(n)
        before, after = seconds(workload, n), seconds(workload, larger)
        print(
            f"| {workload.name} | {n} | {1e3 * before:.1f} | {larger} | {1e3 * after:.1f} "
            f"| {(larger / n) ** workload.layout.power:.1f} | {after / before:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
