"""The distance functions, with a user's function for the metric."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._core import arguments, mesh_axes
from jaxops15._core.signature import Call
from jaxops15._pairs import shapes
from jaxops15._pairs.formulas import functions, primitive
from jaxops15._pairs.formulas.formula import Role
from jaxops15._pairs.formulas.functions import Function
from jaxops15._pairs.formulas.pairs import Pairs
from jaxops15._pairs.formulas.reduction import Arguments, Reducer, Reduction, State
from jaxops15._pairs.operands import Operands
from jaxops15._pairs.reducers.smallest import Smallest
from jaxops15._pairs.reducers.sums import SUM
from jaxops15._pairs.spec import Spec


@jax.tree_util.register_pytree_node_class
class Traced:
    """A user's function of scalars or rows. Under `jit`, only what it closed over is dynamic."""

    def __init__(self, function: Function, closure: Sequence[Array]) -> None:
        self.function, self.closure = function, closure

    def __call__(self, *arguments: Array) -> Array:
        dtypes = (a.dtype for a in self.function.last_arguments(len(arguments)))
        return self.function(self.closure, *map(jnp.astype, arguments, dtypes))[0]

    def tree_flatten(self) -> tuple[Sequence[Array], Function]:
        return self.closure, self.function

    @classmethod
    def tree_unflatten(cls, function: Function, closure: Sequence[Array]) -> "Traced":
        return cls(function, closure)

    @classmethod
    def of_scalar(cls, caller: str, name: str, f: Callable[..., Any], *types: Any) -> "Traced":
        function, closure = functions.trace(caller, name, f, *types)
        if function.shapes != [()]:
            raise ValueError(
                f"{caller}: {name} must return one scalar, not arrays of shapes {function.shapes}. "
                "pair_reduce takes functions with more values."
            )
        return cls(function, closure)


def metric(
    caller: str, p: Any, metric: Any, dtype: Any, w: Any, V: Any, VI: Any, **rows: Any
) -> tuple[Spec, Traced]:
    """For a metric that is a function, in its own place or in p's."""
    f, other = (metric, p) if callable(metric) else (p, metric)
    unused = [*arguments.given(w=w, V=V, VI=VI), *["p or second metric"] * (other not in (None, 2))]
    if unused:
        raise ValueError(f"{caller}: a function as the metric takes no {unused[0]}. Close over it.")
    spec = Spec(caller, "function", 2.0, dtype)
    arrays = shapes.as_rows(spec, 1 if caller == "paired_distances" else 2, **rows)
    x, *_, y = [jax.ShapeDtypeStruct(a.shape[-1:], a.dtype) for a in arrays.values()] * 2
    return spec, Traced.of_scalar(caller, "metric", f, x, y)


def _dtype(spec: Spec, metric: Traced) -> Any:
    """The floating one that the metric's value is rounded to."""
    like = jnp.zeros((), metric.function.dtypes[0])
    return arguments.result_type(spec.function, like, dtype=spec.dtype)[0]


def prepare(
    spec: Spec, metric: Traced, rows: Mapping[str, Array], others: Mapping[str, tuple[str, Array]]
) -> Operands:
    """As `operands.prepare`. The rows keep their dtypes, and the metric's value stands for them."""
    sides = dict(zip(rows, zip(("nd", "md"), rows.values(), strict=True), strict=True))
    arrays = shapes.aligned(spec, sides | {**others})
    numbers = [jnp.zeros((), metric.function.dtypes[0])]
    numbers += [a for name, (_, a) in others.items() if name != "where"]
    dtype, weak = arguments.result_type(spec.function, *numbers, dtype=spec.dtype)
    x, y = functions.unrounded([arrays.pop(name) for name in rows])
    return Operands(x, y, (), Call(arguments.kernel_dtype(dtype, *numbers), weak), dtype, arrays)


def _reduce(
    spec: Spec,
    metric: Traced,
    pairs: Pairs,
    rows: Arguments,
    reducer: Reducer = SUM,
    destination: Role = Role.X,
    radius: Any = None,
) -> State:
    """Of the distances between the two `rows`, or with a radius of whether they are within it."""

    def value(_: Pairs, given: Arguments) -> list[Array]:
        own, radius = given.shared
        distance = own(*given.x, *given.y).astype(arguments.compute_dtype(_dtype(spec, metric)))
        return [
            distance
            if radius is None
            else (distance <= radius.astype(distance.dtype)).astype(jnp.int32)
        ]

    given = functions.unrounded(rows)._replace(
        shared=functions.unbatched((metric, radius), pairs.rank)
    )
    origin = metric.function.origin
    return primitive.reduce(*Reduction.trace(pairs, given, value, reducer, origin, destination))[0]


@jax.jit(static_argnums=0)
def cdist(spec: Spec, metric: Traced, x1: Array, x2: Array) -> Array:
    x1, x2 = shapes.aligned(spec, {"x1": ("nd", x1), "x2": ("md", x2)}).values()
    pairs = Pairs.of(x1.shape[-2], x2.shape[-2], x1.ndim - 2)
    (matrix,) = _reduce(spec, metric, pairs, Arguments([x1], [x2]), destination=Role.PAIR)
    return matrix.astype(_dtype(spec, metric))


@jax.jit(static_argnums=0)
def paired(spec: Spec, metric: Traced, x1: Array, x2: Array) -> Array:
    leading = {"x1": x1.shape[:-1], "x2": x2.shape[:-1]}
    arguments.require_broadcastable(spec.function, "leading shape", leading)
    shape = jnp.broadcast_shapes(*leading.values())
    named = {"x1": ("nd", jnp.atleast_2d(x1)), "x2": ("nd", jnp.atleast_2d(x2))}
    both = [*shapes.aligned(spec, named).values()]
    rank, n = both[0].ndim - 2, shape[-1] if shape else 1
    both = mesh_axes.agreed(
        ["nd"] * 2, [jnp.broadcast_to(a, (*a.shape[:-2], n, a.shape[-1])) for a in both], "n"
    )
    (distances,) = _reduce(spec, metric, Pairs.of(n, 1, rank), Arguments(x=both))
    return distances.reshape(shape).astype(_dtype(spec, metric))


def nearest(
    spec: Spec, metric: Traced, k: int, exclude_self: bool, named: Mapping[str, tuple[str, Array]]
) -> tuple[list[Array], dict[str, Array], Any]:
    """The unrounded distances and the indices; the masks with their batch dimensions; the dtype."""
    pairs, rows, masks = _among(spec, exclude_self, named)
    distances, indices = _reduce(spec, metric, pairs, rows, Smallest(max(k, 1)))
    return [distances[..., :k], indices[..., :k].astype(int)], masks, _dtype(spec, metric)


def count(
    spec: Spec,
    metric: Traced,
    radius: Any,
    exclude_self: bool,
    named: Mapping[str, tuple[str, Array]],
) -> Array:
    """Of the points within a radius."""
    pairs, rows, _ = _among(spec, exclude_self, named)
    return _reduce(spec, metric, pairs, rows, radius=jnp.asarray(radius))[0].astype(int)


def _among(
    spec: Spec, exclude_self: bool, named: Mapping[str, tuple[str, Array]]
) -> tuple[Pairs, Arguments, dict[str, Array]]:
    masks = shapes.aligned(spec, named)
    x, y = masks.pop("queries"), masks.pop("points")
    options = {"y_mask": masks.get("where"), "exclude_self": exclude_self}
    return Pairs.of(x.shape[-2], y.shape[-2], x.ndim - 2, **options), Arguments([x], [y]), masks
