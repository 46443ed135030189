"""Every row of the benchmark, in order."""

from benchmarks import custom, distances, elementwise, metrics, reductions, rows
from benchmarks.case import Case


def all_cases(gpu: bool) -> list[Case]:
    modules = distances, metrics, reductions, elementwise, custom, rows
    return [case for module in modules for case in module.cases(gpu)]
