"""The calls that the saved programs make: each kernel, in each way that its attributes allow."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops15._core.kernel import KERNELS, Kernel
from jaxops15._core.signature import Call
from jaxops15._distance import triangles
from jaxops15._distance.metrics import BOOLEAN, METRICS

Run = Callable[..., Any]  # A kernel, or its reference.


@dataclasses.dataclass(frozen=True)
class Program:
    """`calls(run, *arguments)` yields the results of one kernel.

    Attributes:
        arguments: A letter for each dimension of each, after the batch's. Values are in (0, 1).
        edition: Tells apart the files of a target that has come to take more.
    """

    kernel: Kernel
    arguments: Sequence[str]
    calls: Callable[..., Iterator[Any]]
    edition: str = ""


def _call(dtype: str = "float32", **attributes: Any) -> Call:
    return Call(np.dtype(dtype), attributes=tuple(attributes.items()))


def _metric(name: str, **more: Any) -> Call:
    return _call(metric=name, p=2.5 if name.startswith("minkowski") else 2.0, **more)


def _maps(kernel: Kernel) -> Program:
    def calls(run: Run, *operands: Array) -> Iterator[Any]:
        if kernel.name == "bce_mean":
            operands = (*operands[:-1], operands[-1][:1])
        yield run(*operands, call=_call())
        yield run(*operands, call=_call().but(sum_axes=(0,)))

    return Program(kernel, ["k"] * len(kernel.signature.operands), calls)


def _rows(name: str, dtype: str, *ways: dict[str, Any]) -> Program:
    def calls(run: Run, *operands: Array) -> Iterator[Any]:
        return (run(*operands, call=_call(dtype, **way)) for way in ways)

    cores = [core.replace("n", "k") for core in KERNELS[name].signature.operands]
    return Program(KERNELS[name], cores, calls)


def _distances(run: Run, x: Array, y: Array, w: Array) -> Iterator[Any]:
    words = [(8 * a).astype("uint32") for a in (x, y)]
    for name, metric in METRICS.items():
        if name in ("hamming", "mismatches"):
            yield run(*words, call=_metric(name))
        elif name.startswith("packed_"):
            yield run(*words, jnp.full_like(w, 3), call=_metric(name))
        elif name in BOOLEAN:
            yield run(x.round(), y.round(), w, call=_metric(name))
        else:
            yield run(x, y, call=_metric(name))
        if metric.weight_slope:
            yield run(x, y, w, call=_metric(name))
    yield run(*words, w, call=_metric("mismatches"))


def _slopes(kernel: Kernel) -> Program:
    def calls(run: Run, seed: Array, x: Array, y: Array) -> Iterator[Any]:
        for name, metric in METRICS.items():
            if metric.slope:
                distances = KERNELS["cdist"](x, y, call=_metric(name))
                yield run(seed, x, y, distances, call=_metric(name))
            if metric.weight_slope and kernel.name.endswith("x1"):
                yield run(seed, x, y, distances, call=_metric(f"{name}_weights"))

    return Program(kernel, kernel.signature.operands[:3], calls, ".all_metrics")


def _with_and_without_weights(run: Run, *operands: Array, **more: Any) -> Iterator[Any]:
    return (run(*some, call=_metric("euclidean", **more)) for some in (operands, operands[:-1]))


def _neighbours(run: Run, x: Array, y: Array, mask: Array, w: Array) -> Iterator[Any]:
    excluded = jnp.arange(x.shape[-2])[None]
    return _with_and_without_weights(run, x, y, mask > 0.3, excluded, w, k=3)


def _kernel_sums(kernel: Kernel) -> Program:
    def calls(run: Run, x: Array, y: Array, w: Array) -> Iterator[Any]:
        queries = jnp.concatenate([x, x[..., :1]], -1)
        for reduction, shape, metric in (
            ("logsumexp", "exp", "sqeuclidean"),
            ("sum", "matern32", "euclidean"),
            ("mean", "matern52", "cityblock"),
        ):
            points = jnp.concatenate([y, y[..., :1], *[y] * (reduction != "logsumexp")], -1)
            call = _metric(metric, kernel=shape, reduction=reduction)
            weights = [w] * (reduction == "mean" or kernel.name.endswith("_w"))
            if kernel.name == "kernel_sum":  # Each back end chooses its own shifts.
                yield run(queries, points, *weights, call=call)[0]
            else:
                results = KERNELS["kernel_sum"](queries, points, *weights, call=call)
                yield run(jnp.cos(results[0]), queries, points, *results, *weights, call=call)

    return Program(kernel, ["nd", "md", "1d"], calls)


def _to_square(run: Run, matrices: Array) -> Iterator[Any]:
    yield run(triangles.to_condensed(matrices), matrices[..., 0] > 0, call=_call())


def programs() -> list[Program]:
    orders = {"stable": True, "descending": False}, {"stable": False, "descending": True}
    return [
        *(_maps(k) for k in KERNELS.values() if not any(k.signature.operands)),
        Program(KERNELS["cdist"], ["nd", "md", "1d"], _distances, ".all_metrics"),
        *(_slopes(k) for name, k in KERNELS.items() if name.startswith("cdist_")),
        Program(KERNELS["paired"], ["1d", "1d", "1d"], _with_and_without_weights),
        Program(KERNELS["pdist"], ["nd", "nd", "1d"], _with_and_without_weights),
        Program(KERNELS["knn"], ["nd", "kd", "k", "1d"], _neighbours),
        *(_kernel_sums(k) for name, k in KERNELS.items() if name.startswith("kernel_sum")),
        Program(KERNELS["to_square"], ["nn"], _to_square),
        Program(KERNELS["to_condensed"], ["nn"], lambda run, a: iter([run(a, call=_call())])),
        _rows("sort", "float32", *orders),
        _rows("argsort", "int32", *orders),
        _rows("sort_key_val", "float32", {"stable": True}),
        _rows("top_k", "int32", {"k": 1}, {"k": 5}),
        _rows("argmax", "int32", {}),
        _rows("argmin", "int32", {}),
        _rows("cumsum", "float32", {"reverse": False}, {"reverse": True}),
        _rows("mean_var", "float32", {"ddof": 0.0}, {"ddof": 1.5}),
    ]


def flattened(program: Program, run: Run) -> Callable[..., Array]:
    def function(*arguments: Array) -> Array:
        results = jax.tree.leaves(list(program.calls(run, *arguments)))
        return jnp.concatenate([result.ravel().astype("float32") for result in results])

    return function
