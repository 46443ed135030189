"""Measures one case: all contenders in one process, taking turns."""

import concurrent.futures
import dataclasses
import functools
import importlib.util
import operator
import os
import statistics
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import threadpoolctl

from benchmarks.case import OURS, Case, Contender, Limit

# A turn lasts about this long. The pause before it lets the last contender's threads stop spinning.
_TURN_SECONDS, _PAUSE_SECONDS = 0.05, 0.02
# A peer that is this many times slower than the fastest is timed only once.
_HOPELESS = 5


@dataclasses.dataclass(frozen=True)
class Runner:
    call: Callable[[], Any]
    wait: Callable[[Any], Any] = lambda result: result
    fetch: Callable[[Any], Any] = lambda result: result  # To NumPy arrays.
    is_clock: bool = False  # Whether a call returns its seconds.


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _runner(contender: Contender, arrays: Sequence[np.ndarray]) -> Runner:
    if contender.library in ("numpy", "clock"):
        call = functools.partial(contender.function, *arrays)
        return Runner(call, is_clock=contender.library == "clock")
    if contender.library == "jax":
        call = functools.partial(contender.function, *jax.device_put(list(arrays)))
        return Runner(call, jax.block_until_ready, jax.device_get)

    import torch

    tensors = [
        torch.from_numpy(a.astype(np.promote_types(a.dtype, np.float32))).to(
            "cuda" if on_gpu() else "cpu", getattr(torch, a.dtype.name), copy=True
        )
        for a in arrays
    ]
    return Runner(
        functools.partial(contender.function, *tensors),
        lambda _: torch.cuda.synchronize() if on_gpu() else None,
        lambda result: jax.tree.map(lambda t: t.detach().double().cpu().numpy(), result),
    )


def _limits(limit: Limit, arrays: Sequence[np.ndarray]) -> dict[str, Runner]:
    source = np.ones(max(limit.copied_bytes // 4, 1), np.float32)
    if on_gpu():
        limits = {"copy": _runner(Contender("jax", jax.jit(lambda a: -a)), [source])}
        if limit.products:
            product = jax.jit(lambda x, y: jax.numpy.matmul(x, y.mT, precision="highest"))
            limits["matmul"] = _runner(Contender("jax", product), arrays[:2])
        return limits

    limits = {"copy": _on_every_core(_copy, [[a] for a in np.array_split(source, cores())])}
    if limit.products:
        wide = (a.astype(np.promote_types(a.dtype, np.float32)) for a in arrays[:2])
        short, long = sorted(wide, key=lambda a: a.shape[-2])
        parts = [[rows, short.mT] for rows in np.array_split(long, cores(), -2)]
        limits["matmul"] = _on_every_core(np.matmul, parts)
    return limits


def _copy(source: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    return np.concatenate([source], out=out)


def _on_every_core(function: Callable[..., np.ndarray], parts: Sequence[Sequence[Any]]) -> Runner:
    """A NumPy call per part. Its result's pages are there already, so it pays no page faults."""
    pool = concurrent.futures.ThreadPoolExecutor(len(parts))
    calls = [functools.partial(function, *part, out=function(*part)) for part in parts]
    controller = threadpoolctl.ThreadpoolController()

    def call() -> list[np.ndarray]:
        # BLAS's own threads would go on spinning into the next contender's turn.
        with controller.limit(limits=1, user_api="blas"):
            return list(pool.map(operator.call, calls))

    return Runner(call)


def _time(runner: Runner, calls: int) -> float:
    """Seconds per call. A GPU's calls are queued, so that launching them hides behind the work."""
    if runner.is_clock:
        return runner.call()
    start = time.perf_counter()
    for i in range(calls):
        result = runner.call()
        if i == calls - 1 or not on_gpu():
            runner.wait(result)
        del result
    return (time.perf_counter() - start) / calls


def _take_turns(runners: Mapping[str, Runner], peers: Collection[str], rounds: int) -> dict:
    latest = {name: _time(runner, 1) for name, runner in runners.items()}
    fastest = min((latest[name] for name in peers), default=0)
    hopeless = {name for name in peers if latest[name] > max(_HOPELESS * fastest, _TURN_SECONDS)}
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            if name in hopeless:
                seconds[name] = [latest[name]]
                continue
            time.sleep(_PAUSE_SECONDS)
            if latest[name] < _TURN_SECONDS and not runner.is_clock:
                _time(runner, 1)  # Wakes its threads and fills the caches.
            latest[name] = _time(runner, max(int(_TURN_SECONDS / latest[name]), 1))
            seconds[name].append(latest[name])
    return seconds


def measure(
    case: Case, rounds: int, dropped: Mapping[str, str], trying: Callable[[str | None], None]
) -> dict[str, Any]:
    """A row of results. `trying` hears of each peer's first call, which may never return."""
    if on_gpu() and (torch := sys.modules.get("torch")):
        torch.cuda.empty_cache()  # Its gradient at p = 1 would leave it holding 34 GB.
    arrays = case.inputs()
    with jax.enable_x64(arrays[0].dtype == np.float64):
        error = case.error(*arrays)
        runners, errors, absent = {}, {}, dict(dropped)
        for name, contender in case.contenders.items():
            if name in absent or (
                contender.library == "torch" and not importlib.util.find_spec("torch")
            ):
                continue
            try:
                runner = _runner(contender, arrays)
                trying(None if name == OURS else name)
                result = runner.fetch(runner.call())
            # No memory, no such dtype, or a PyTorch that was built without CUDA.
            except (RuntimeError, ValueError, AssertionError) as failure:
                if name == OURS:
                    raise
                absent[name] = str(failure).splitlines()[0]
                continue
            finally:
                trying(None)
            runners[name], errors[name] = runner, None if runner.is_clock else error(result)
            del result

        peers = [name for name in runners if name != OURS]
        limits = _limits(case.limit, arrays) if case.limit else {}
        for runner in limits.values():
            _time(runner, 1)
        seconds = _take_turns(runners | limits, peers, rounds)

    median = {name: statistics.median(times) for name, times in seconds.items()}
    row: dict[str, Any] = {
        "case": case.name,
        "target": case.target,
        "contenders": {n: {"seconds": median[n], "error": errors[n]} for n in runners},
        "absent": absent,
    }
    if peers:
        peer = min(peers, key=median.__getitem__)
        ratios = [theirs / ours for theirs, ours in zip(seconds[peer], seconds[OURS], strict=False)]
        low, ratio, high = np.quantile(ratios, [0.25, 0.5, 0.75]).tolist()
        row |= {"peer": peer, "ratio": ratio, "spread": [low, high]}
    if case.limit:
        least = {"copy": median["copy"], "matmul": case.limit.products * median.get("matmul", 0)}
        row["limit"] = max(least, key=least.__getitem__)
        row["share"] = least[row["limit"]] / median[OURS]
    return row
