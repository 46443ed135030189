"""pair_reduce."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments, undefined
from jaxops15._pairs import choice
from jaxops15._pairs.choice import Choice, SegmentIds
from jaxops15._pairs.formulas import functions, results
from jaxops15._pairs.formulas.formula import Outcome
from jaxops15._pairs.formulas.functions import Function
from jaxops15._pairs.formulas.pairs import Pairs
from jaxops15._pairs.formulas.reduction import Arguments
from jaxops15._pairs.formulas.results import REDUCTIONS, Reduce
from jaxops15._pairs.formulas.sides import read_side, require_rows, twins_in, with_twins
from jaxops15._pairs.segments import BySegment
from jaxops15._pairs.spec import Spec

_SPEC = Spec("pair_reduce", "function", 2.0, None)
_NAME = _SPEC.function


def pair_reduce(
    f: Callable[[Any, Any], Any],
    x: Any,
    y: Any,
    reduce: Reduce = "sum",
    *,
    where: ArrayLike | None = None,
    query_where: ArrayLike | None = None,
    exclude_self: bool = False,
    exclude: ArrayLike | None = None,
    segment_ids: SegmentIds | None = None,
) -> Any:
    """For each i, the reduction over j of `f(x[i], y[j])`, in linear memory.

    `f` is an ordinary JAX function of one row of each side. It may close over traced values, and
    the result is differentiable in those, in `x` and in `y`, to any order. Use `jax.vmap` for
    batches. A small `f` is compiled, and any other, such as a network, is run by XLA on a block of
    pairs at a time.

    A pair that is masked or excluded adds nothing to any derivative, whatever `f` is there.

    Args:
        f: Returns an array, or a pytree of them.
        x: An array, or a pytree of arrays, with n rows. It may hold integers and booleans.
        y: Likewise, with m rows.
        reduce: It is taken for each element of what `f` returns. As in `knn`, ties go to the lower
            index and NaN comes last. Without any pair, a sum is 0, "min" is inf, "max" and
            "logsumexp" are -inf, and an index is m.
        where: Boolean, (m,): the rows of `y` that count.
        query_where: Boolean, (n,). The other rows of `x` get the result of no pairs.
        exclude_self: Leaves out the pairs (i, i). It needs n = m.
        exclude: (n, k), as in `knn`.
        segment_ids: (n,) and (m,), as in `knn`.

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
    twins = twins_in(x, y)
    x, y = read_side(_NAME, "x", x), read_side(_NAME, "y", y)
    function, closure = functions.trace(_NAME, "f", f, *jax.tree.map(functions.row_of, (x, y)))
    x, y = jax.tree.leaves(x), jax.tree.leaves(y)
    chosen = choice.read(
        _SPEC,
        y[0].shape[0],
        where=where,
        query_where=query_where,
        segment_ids=segment_ids,
        exclude=exclude,
        exclude_self=exclude_self,
    )
    require_rows(_NAME, chosen, x=x[0].shape[0], y=y[0].shape[0])
    found = _reduce(function, reduce, twins, chosen, x, y, closure)
    return jax.tree.unflatten(function.results, found)


@jax.jit(static_argnums=(0, 1, 2))
def _reduce(
    function: Function,
    reduce: str,
    twins: tuple[int | None, ...],
    chosen: Choice,
    x: list,
    y: list,
    closure: list,
) -> list[Array]:
    rows = {k: jax.ShapeDtypeStruct((a[0].shape[0], 0), bool) for k, a in (("x", x), ("y", y))}
    chosen, (x, y) = chosen.checked(_SPEC, rows), functions.unrounded((x, y))

    def call(_: Pairs, of: Arguments) -> Outcome:
        return Outcome(True, False, function(of.shared, *of.x, *of.y))

    given = Arguments(x, with_twins(twins, x, y), shared=closure)
    found = over_all_pairs(function, reduce, chosen, given, call)
    return found if chosen.spoilt is None else undefined.marked(chosen.spoilt, found, x, closure)


def over_all_pairs(
    function: Function,
    reduce: str,
    chosen: Choice,
    given: Arguments,
    call: Callable[[Pairs, Arguments], Outcome],
) -> list[Array]:
    """As `results.of`, for a checked choice. Each side's arguments are a list of arrays."""
    order = BySegment(chosen)
    x, y = [*map(order.queries, given.x)], [*map(order.points, given.y)]
    if chosen.has_one_segmentation:
        y = with_twins(twins_in(given.x, given.y), x, y)
    pairs = Pairs.chosen(order.choice, x[0].shape[0], y[0].shape[0])
    found = results.of(function, reduce, pairs, given._replace(x=x, y=y), call)
    return [order.unsorted(order.point_indices(a) if "arg" in reduce else a) for a in found]
