"""radius_components."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops15._core import compat, mesh_axes
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Signature
from jaxops15._pairs import within
from jaxops15._pairs.boxes.lattice import Box, Periodic
from jaxops15._pairs.choice import Choice
from jaxops15._pairs.neighbours import BruteForce
from jaxops15._pairs.spec import Spec
from jaxops15._pairs.tree import kernels, reference
from jaxops15._space import request as requests
from jaxops15._space import space as spaces
from jaxops15._space.found import AmongAll, Found, InSpace, Source
from jaxops15._space.index import Index
from jaxops15._space.request import Request
from jaxops15._space.tree import Tree

_SPEC = Spec("radius_components", "euclidean", 2.0, None)


def radius_components(
    points: ArrayLike | Tree | Index,
    radius: ArrayLike,
    *,
    point_radius: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    box: Box | None = None,
    periodic: Periodic = True,
    where: ArrayLike | None = None,
) -> Array:
    """For each point, the lowest index in its connected group: friends-of-friends.

    Two points are connected if `radius_pairs` would list them, in either direction, but no list is
    made. The result has shape (..., m). Masked points and padding get m, and a point with NaN is
    alone. A traced radius or box that cannot be used gives labels of -1.

    Args:
        points: Shape (..., m, d), or what `build_tree` or `build_index` made of them.
        radius: One number, or (..., m). It may be traced.
        point_radius: As in `radius_pairs`, and so are the options after it. For spheres that touch,
            pass the same array as `radius`.

    >>> x = jnp.array([[0.0], [3.0], [1.0], [6.0]])
    >>> jaxops15.radius_components(x, 1.0, box=6.5)
    Array([0, 1, 0, 0], dtype=int32)
    """
    options = {"radius": radius, "point_radius": point_radius, "exclude_self": True}
    request = requests.read_cloud(_SPEC, points, box, periodic, where, segment_ids, **options)
    if not requests.takes_tree(_SPEC, None, request.tree):
        return _among_all(request.tree.points, request.whole_choice)
    requests.require_few_images(_SPEC, request)
    return _in_space(request)


@jax.jit
def _in_space(request: Request) -> Array:
    space = spaces.prepare(_SPEC, request)
    call = space.call.but(attributes=()).with_attributes(symmetric=space.choice.is_symmetric)
    labels = space.search(_IN_SPACE, call=call)
    # A bad radius of one point leaves the groups of the others in doubt too.
    spoilt = ~space.is_usable(space.tree.segments)
    if space.choice.spoilt is not None:
        spoilt |= space.choice.spoilt.any(-1, keepdims=True)
    return _finished(labels, space.tree.findable, spoilt)


@jax.jit
def _among_all(points: Any, choice: Choice) -> Array:
    search = BruteForce(_SPEC, None, points, points, choice)
    near = within.Within(search)
    operands, call = near.operands()
    labels = _AMONG_ALL(*operands, call=call.with_attributes(half=search.choice.is_symmetric))
    labels = search.order.unsorted(search.order.point_indices(labels))
    present = search.present if search.choice.where is None else search.choice.where
    return _finished(labels, present, near.is_bad.any(-1, keepdims=True))


def _finished(labels: Array, present: Array, spoilt: Array) -> Array:
    present, spoilt = map(mesh_axes.gathered, (present, spoilt))
    return jnp.where(present, jnp.where(spoilt, -1, mesh_axes.gathered(labels)), labels.shape[-1])


def _union_find(source: Source) -> Array:
    """In one forest for all batches, whose roots are the lowest indices of their trees."""
    m, count = jnp.asarray(source.m, jnp.int32), math.prod(source.batch) * source.m
    if not jax.export.is_symbolic_dim(count) and count >= 2**31:
        raise ValueError(f"{_SPEC.function}: there are {count} points. Work on fewer than 2^31.")

    def join(found: Found, parents: Array) -> Array:
        def hook(state: tuple) -> tuple:
            """Each root goes under the lowest that it has a pair with. Few rounds join them all."""
            parents, ends, _ = state
            parents, ends = _roots(parents, ends)
            has_hooked = jnp.array(False)
            for own, other in (ends, ends[::-1]):
                axes = [i for i, size in enumerate(own.shape) if size == 1]
                lowest = jnp.where(found.counts, other, own).min(axes, keepdims=True)
                parents, has_hooked = parents.at[own].min(lowest), has_hooked | (lowest < own).any()
            return parents, ends, has_hooked

        ends = [found.batch * m + rows for rows in (found.x, found.y)]
        return jax.lax.while_loop(lambda state: state[2], hook, (parents, ends, jnp.array(True)))[0]

    nodes = jnp.arange(count, dtype=jnp.int32)
    _, (roots,) = _roots(source.fold(join, nodes), [nodes])
    return (roots % m).reshape(*source.batch, source.m)


def _roots(parents: Array, nodes: list[Array]) -> tuple[Array, list[Array]]:
    """It halves the paths on its way, so that a chain of the nodes takes few steps."""

    def climb(state: tuple) -> tuple:
        parents, nodes, _ = state
        above = [parents[parents[a]] for a in nodes]
        for old, new in zip(nodes, above, strict=True):
            parents = parents.at[old].min(new)
        return parents, above, jnp.stack([(parents[a] != a).any() for a in above]).any()

    return jax.lax.while_loop(lambda state: state[2], climb, (parents, nodes, jnp.array(True)))[:2]


def _of_space(*operands: Array, **_: Any) -> Array:
    with compat.off_the_mesh():
        return _union_find(InSpace.of(reference.Space(*operands)))


def _of_all(*operands: Array, sum_axes: tuple, **options: Any) -> Array:
    with compat.off_the_mesh():
        return _union_find(AmongAll.of(within.Operands(*operands), **options))


# They take masked points for points that are alone.
_IN_SPACE = Kernel(
    "radius_components",
    Signature(f"{kernels.SPACE}->m", indices=(0,), announces="limits"),
    _of_space,
    cpu=True,
)
_AMONG_ALL = Kernel("components_among_all", Signature(f"{within.CORES}->m", indices=(0,)), _of_all)
