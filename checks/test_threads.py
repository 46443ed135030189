"""Calls that overlap neither hang nor change a bit, however many threads and cores XLA has."""

import functools
import os

import pytest
from processes import run_code

from checks.workloads import WORKLOADS
from jaxops15._core.kernel import KERNELS
from jaxops15._core.native import target

ROUNDS = 1000
CORES = sorted(os.sched_getaffinity(0))


@functools.cache
def digest(mode, rounds, cores, threads):
    """A hang is an error too, since `run_code` waits only so long."""
    source = f"""
        import os
        os.sched_setaffinity(0, {CORES[-cores:]})
        from checks import rounds
        rounds.main({mode!r}, {rounds})
    """
    return run_code(source, PJRT_NPROC=str(threads))


def test_the_workloads_call_every_kernel():
    text = "".join(w.jitted.lower(*w.arguments(w.layout.small)).as_text() for w in WORKLOADS)
    assert [name for name in KERNELS if f"@{target(name)}(" not in text] == []


# With one thread, whatever waits for the pool waits for ever. With many on one core, a thread is
# put to sleep at any point of a job.
@pytest.mark.parametrize(("cores", "threads"), [(len(CORES), max(len(CORES), 4)), (1, 1), (1, 16)])
@pytest.mark.parametrize("mode", ["threads", "jit"])
def test_every_round_gives_the_same_bits(mode, cores, threads):
    assert digest(mode, ROUNDS, cores, threads) == digest("threads", 0, 1, 1)
