"""pair_reduce."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, entry
from jaxops15._pairs import operands
from jaxops15._pairs.formulas import derivatives as derivatives  # Gives the kernels their rules.
from jaxops15._pairs.formulas import functions, kernels
from jaxops15._pairs.formulas.formula import Formula, Outcome, is_real
from jaxops15._pairs.formulas.functions import Function

_NAME = "pair_reduce"
Reduce = Literal["sum", "logsumexp", "min", "max", "argmin", "argmax"]
REDUCTIONS = get_args(Reduce)


def pair_reduce(
    f: Callable[[Any, Any], Any],
    x: Any,
    y: Any,
    reduce: Reduce = "sum",
    *,
    where: ArrayLike | None = None,
    query_where: ArrayLike | None = None,
    exclude_self: bool = False,
) -> Any:
    """For each i, the reduction over j of `f(x[i], y[j])`, compiled, and in linear memory.

    `f` is an ordinary JAX function of one row of each side. It may close over traced values, and
    the result is differentiable in those, in `x` and in `y`, to any order. Use `jax.vmap` for
    batches. What cannot be compiled runs as plain JAX, with a warning.

    A pair that is masked or excluded adds nothing to any derivative, whatever `f` is there.

    Args:
        f: Returns a small array, or a pytree of them.
        x: An array, or a pytree of arrays, with n rows. It may hold integers and booleans.
        y: Likewise, with m rows.
        reduce: It is taken for each element of what `f` returns. As in `knn`, ties go to the lower
            index and NaN comes last. Without any pair, a sum is 0, "min" is inf, "max" and
            "logsumexp" are -inf, and an index is m.
        where: Boolean, (m,): the rows of `y` that count.
        query_where: Boolean, (n,). The other rows of `x` get the result of no pairs.
        exclude_self: Leaves out the pairs (i, i). It needs n = m.

    Returns:
        What `f` does, with a leading dimension of n.

    >>> def pull(a, b):
    ...     return (b - a) / jnp.linalg.norm(b - a) ** 3
    >>> x = jnp.array([[0.0, 0.0], [2.0, 0.0]])
    >>> jaxops15.pair_reduce(pull, x, x, exclude_self=True)
    Array([[ 0.25,  0.  ],
           [-0.25,  0.  ]], dtype=float32)
    """
    arguments.require_choice(_NAME, "reduce", reduce, REDUCTIONS)
    x, y = read_side(_NAME, "x", x), read_side(_NAME, "y", y)
    function, closure = functions.trace(_NAME, "f", f, *jax.tree.map(functions.row_of, (x, y)))
    x, y = jax.tree.leaves(x), jax.tree.leaves(y)
    where = read_mask(_NAME, "where", where, "y", y[0])
    query_where = read_mask(_NAME, "query_where", query_where, "x", x[0])
    results = _reduce(function, reduce, bool(exclude_self), x, y, closure, where, query_where)
    return jax.tree.unflatten(function.results, results)


def read_mask(function: str, name: str, mask: Any, of: str, rows: Array) -> Any:
    """None, or a boolean for each of the rows of the argument `of`."""
    if (mask := entry.from_host(function, name, mask)) is None:
        return None
    arguments.require_boolean(function, arguments.as_arrays(function, **{name: mask}))
    if jnp.shape(mask) != rows.shape[:1]:
        raise ValueError(
            f"{function}: {name} must have shape {rows.shape[:1]}, with a value for each row of "
            f"{of}, not {jnp.shape(mask)}. To leave out the pairs (i, i), pass exclude_self=True. "
            "Mask other pairs inside f."
        )
    return mask


def read_side(function: str, name: str, tree: Any) -> Any:
    def convert(path: Any, leaf: Any) -> Array:
        label = name + jax.tree_util.keystr(path)
        arrays = arguments.as_arrays(
            function, **{label: entry.from_host(function, label, leaf, True)}
        )
        arguments.require_real(function, arrays)
        return arrays[label]

    tree = jax.tree.map_with_path(convert, tree)
    shapes = [a.shape for a in jax.tree.leaves(tree)]
    if not shapes or any(not shape or shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(
            f"{function}: the arrays of {name} must all have the rows in their first dimension, "
            f"but their shapes are {shapes}. Close over what all rows share."
        )
    return tree


@jax.jit(static_argnums=(0, 1, 2))
def _reduce(
    function: Function,
    reduce: str,
    exclude_self: bool,
    x: list,
    y: list,
    closure: list,
    where: Array | None,
    query_where: Array | None,
) -> list[Array]:
    n, m = x[0].shape[0], y[0].shape[0]
    operands.excluded(_NAME, exclude_self, n, m)

    def values(closure: Sequence[Array], *rows: Array) -> list[Array]:
        return [for_reducer(reduce, value) for value in function(closure, *rows)]

    given = values, function.origin, 0, x, y, closure, where, exclude_self
    return results(function, reduce, n, lambda: masked(*given, query_where=query_where))


def results(
    function: Function, reduce: str, n: Any, traced: Callable[[], tuple[Formula, Sequence[Array]]]
) -> list[Array]:
    """`traced` gives the formula of the function's values `for_reducer`, and its operands."""
    # An empty result would be a kernel without values.
    if not any(0 not in shape for shape in function.shapes):
        dtypes = [int if reduce.startswith("arg") else dtype for dtype in function.dtypes]
        return [jnp.zeros((n, *s), t) for s, t in zip(function.shapes, dtypes, strict=True)]
    reducer = reduce if reduce in ("sum", "logsumexp") else "smallest"
    found, count = kernels.reduce(*traced(), reducer), len(function.dtypes)
    finish = functools.partial(_finished, reduce)
    return [*map(finish, function.dtypes, found[:count], found[count : 2 * count] or found)]


def masked(
    values: Callable[..., Sequence[Array]],
    origin: str,
    rank: int,
    x: Sequence[Array],
    y: Sequence[Array],
    closure: Sequence[Array],
    where: Array | None = None,
    exclude_self: bool = False,
    shared: Sequence[Array] = (),
    query_where: Array | None = None,
) -> tuple[Formula, list[Array]]:
    """The formula of `values(closure, *x's row, *y's row, *shared)`, and its operands.

    All arrays but the closure have `rank` batch dimensions.
    """
    # Positions are operands, since a device may have only some of the rows.
    size = y[0].shape[rank]
    dtype = jnp.int32 if jax.export.is_symbolic_dim(size) or size < 2**31 else int
    flags = [arguments.with_rank(jnp.arange(size, dtype=dtype), rank + 1)] * (2 * exclude_self)
    masks = {side: a for side, a in {"x": query_where, "y": where}.items() if a is not None}
    flags += masks.values()
    sides = "x" * len(x) + "y" * len(y) + "p" * len(shared) + "xy" * exclude_self
    sides += "".join(masks) + "p" * len(closure)
    count = len(x) + len(y) + len(shared)

    def function(*given: Array) -> Outcome:
        own = given[count : count + len(flags)]
        keep = own[0] != own[1] if exclude_self else True
        for mask in own[2 * exclude_self :]:
            keep &= mask
        return keep, False, values(given[count + len(flags) :], *given[:count])

    arrays = functions.as_operands(rank, [*x, *y, *shared, *flags], closure)
    types = [
        functions.row_of(a, rank + (side != "p")) for a, side in zip(arrays, sides, strict=True)
    ]
    return Formula.trace(function, types, sides, origin), arrays


def for_reducer(reduce: str, value: Array) -> Array:
    """The greatest are found as the smallest of these."""
    if is_real(value) or reduce == "logsumexp":
        value = value.astype(arguments.compute_dtype(value.dtype))
        return -value if reduce.endswith("max") else value
    if reduce == "sum":
        return value.astype(jax.eval_shape(jnp.sum, value).dtype)
    value = value.astype(jnp.int8) if value.dtype == bool else value
    return ~value if reduce.endswith("max") else value


def _finished(reduce: str, dtype: Any, first: Array, second: Array) -> Array:
    keeps_dtype = jnp.issubdtype(dtype, jnp.floating)
    if reduce == "logsumexp":
        empty = second == 0
        total = jnp.where(empty | (first == jnp.inf), 1, second)
        first = jnp.where(empty, -jnp.inf, first + jnp.log(total))
    elif reduce.startswith("arg"):
        return second[..., 0]
    elif reduce != "sum":
        first, keeps_dtype = first[..., 0], True
        if reduce == "max":
            first = -first if is_real(first) else ~first
        if dtype == jnp.bool_:
            first = first > 0
    return first.astype(dtype) if keeps_dtype else first
