"""pair_reduce."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import arguments
from jaxops15._pairs import shapes
from jaxops15._pairs.formulas import functions, results
from jaxops15._pairs.formulas.functions import Function
from jaxops15._pairs.formulas.pairs import Pairs
from jaxops15._pairs.formulas.reduction import Arguments
from jaxops15._pairs.formulas.results import REDUCTIONS, Reduce
from jaxops15._pairs.formulas.sides import read_mask, read_side, twins_in, with_twins

_NAME = "pair_reduce"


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
    twins, one_mask = twins_in(x, y), where is query_where
    x, y = read_side(_NAME, "x", x), read_side(_NAME, "y", y)
    function, closure = functions.trace(_NAME, "f", f, *jax.tree.map(functions.row_of, (x, y)))
    x, y = jax.tree.leaves(x), jax.tree.leaves(y)
    where = read_mask(_NAME, "where", where, "y", y[0])
    query_where = read_mask(_NAME, "query_where", query_where, "x", x[0])
    static = function, reduce, bool(exclude_self), twins, one_mask
    found = _reduce(*static, x, y, closure, where, query_where)
    return jax.tree.unflatten(function.results, found)


@jax.jit(static_argnums=(0, 1, 2, 3, 4))
def _reduce(
    function: Function,
    reduce: str,
    exclude_self: bool,
    twins: tuple[int | None, ...],
    one_mask: bool,
    x: list,
    y: list,
    closure: list,
    where: Array | None,
    query_where: Array | None,
) -> list[Array]:
    n, m = x[0].shape[0], y[0].shape[0]
    shapes.excluded(_NAME, exclude_self, n, m)
    query_where = where if one_mask else query_where
    pairs = Pairs.of(n, m, x_mask=query_where, y_mask=where, exclude_self=exclude_self)
    x, y = functions.unrounded((x, y))
    given = Arguments(x, with_twins(twins, x, y), shared=closure)
    return results.of(
        function, reduce, pairs, given, lambda _, of: function(of.shared, *of.x, *of.y)
    )
