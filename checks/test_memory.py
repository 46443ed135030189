"""Memory neither leaks nor grows faster than the job, and to run out of it is only an error."""

import ctypes
import gc
import pathlib
import re

import jax
import numpy as np
import pytest
from processes import run_code

from checks.calls import HANDLED, valid_call
from checks.workloads import WORKLOADS
from jaxops15._core.native import target

MIB = 2**20
CALLS = 100_000
LIBC = ctypes.CDLL(None)
M_MMAP_THRESHOLD = -3
# Or glibc keeps large freed blocks in its threads' heaps, and a call that reuses one seems smaller.
LIBC.mallopt(M_MMAP_THRESHOLD, MIB)


def status(field):
    text = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", text)[0])


def resident():
    """Without what the allocator keeps for later, in which growth could hide."""
    gc.collect()
    LIBC.malloc_trim(0)
    return status("VmRSS")


def growth_over(calls, function):
    def repeat(count):
        for _ in range(count):
            jax.block_until_ready(function())
        return resident()

    settled = repeat(calls // 10)
    return repeat(calls) - settled


def test_memory_is_flat_over_many_calls_of_each_kernel():
    rng = np.random.default_rng(0)
    calls = {name: valid_call(kernel) for name, kernel in HANDLED.items()}
    arguments = jax.device_put({name: call.arguments(rng) for name, call in calls.items()})

    @jax.jit
    def everything(arguments):
        return [call.bound(target(name))(*arguments[name]) for name, call in calls.items()]

    # The least that one kernel could leak is 32 bytes a call, which makes 3 MiB.
    assert growth_over(CALLS, lambda: everything(arguments)) < MIB


def test_memory_is_flat_over_jobs_for_several_threads():
    work = [(w.jitted, w.arguments(w.layout.small)) for w in WORKLOADS]
    # A page lost by one workload in each round makes 4 MiB.
    assert growth_over(1000, lambda: [function(*arrays) for function, arrays in work]) < 2 * MIB


def footprint(workload, n):
    """The bytes of the operands and results, and the most that the call held beyond those."""
    arguments = workload.arguments(n)
    compiled = workload.jitted.lower(*arguments).compile()
    before = resident()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    results = jax.block_until_ready(compiled(*arguments))
    given, made = (sum(a.nbytes for a in jax.tree.leaves(side)) for side in (arguments, results))
    return given + made, max(status("VmHWM") - before - made, 0)


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda w: w.name)
def test_memory_grows_no_faster_than_the_job(workload):
    size, extra = footprint(workload, workload.layout.large)
    larger_size, larger_extra = footprint(workload, workload.tenfold(workload.layout.large))
    print(*(f"{a / MIB:.0f}" for a in (size, extra, larger_size, larger_extra)), "MiB")
    # Memory comes in huge pages of 2 MiB, so the smaller figure may be short by a few.
    assert larger_extra <= (extra + 4 * MIB) * larger_size / size


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("jaxops15.cdist(x[:, None], x[:, None])", "Out of memory"),
        ("jaxops15.argsort(x)", "jaxops15 argsort: out of memory"),
    ],
    ids=["for the result", "for scratch"],
)
def test_a_job_beyond_a_cap_raises_and_the_process_lives_on(job, message):
    # The cap leaves room for argsort's result, and none for its copy of the keys.
    source = f"""
        import jax, jaxops15, numpy as np, resource
        job = jax.jit(lambda x: {job})
        small, large = (jax.device_put(np.arange(n, dtype="float32")) for n in (2**11, 2**26))
        expected = np.asarray(job(small))
        compiled = job.lower(jax.block_until_ready(large)).compile()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + large.nbytes * 3 // 2,) * 2)
        for _ in range(3):
            try:
                jax.block_until_ready(compiled(large))
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                print(error)
            np.testing.assert_array_equal(job(small), expected)
    """
    assert run_code(source, MALLOC_ARENA_MAX="1").count(message) == 3
