"""Every row of the benchmark, in order."""

from benchmarks import (
    choices,
    cliffs,
    custom,
    distances,
    elementwise,
    embeddings,
    formulas,
    metrics,
    networks,
    operators,
    particles,
    reductions,
    rows,
    space,
    summaries,
    wide,
)
from benchmarks.case import Case


def all_cases(gpu: bool) -> list[Case]:
    modules = (
        distances,
        metrics,
        cliffs,
        reductions,
        embeddings,
        operators,
        formulas,
        space,
        particles,
        choices,
        summaries,
        networks,
        wide,
        elementwise,
        custom,
        rows,
    )
    return [case for module in modules for case in module.cases(gpu)]
