"""Distances between all pairs of rows, between distinct rows, and between matching rows."""

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops15._core import arguments, entry
from jaxops15._pairs import catalog, kernels, operands, shapes, triangles
from jaxops15._pairs.boxes import nearest
from jaxops15._pairs.boxes.lattice import Box, Periodic
from jaxops15._pairs.formulas import metrics as users
from jaxops15._pairs.spec import Metric, Spec


@entry.public
def cdist(
    x1: ArrayLike,
    x2: ArrayLike,
    p: float | Metric = 2.0,
    *,
    metric: Metric | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    box: Box | None = None,
    periodic: Periodic = True,
) -> Array:
    """Distances between all pairs of rows. Like `torch.cdist` and `scipy.spatial.distance.cdist`.

    Every norm is within 1e-5 of the exact one in float32, however close the rows and however far
    from the origin, and equal rows give exactly 0. docs/metrics.md has each metric's bound.

    A pair whose cotangent is zero adds nothing to the gradient, even if its rows hold NaN. Nor does
    a coincident pair add to any derivative where the distance has a kink. So the Hessian of
    `cdist(...) ** 2` misses such pairs; `metric="sqeuclidean"` is smooth there.

    Args:
        x1: Shape (..., n, d).
        x2: Shape (..., m, d). The batch dimensions of all arguments broadcast.
        p: The order of the norm, a static number from 0 to infinity. 0 counts unequal features.
            As in SciPy, a metric's name may stand here instead.
        metric: "minkowski", the default and the only one to use `p`; "dot", minus the inner
            product; or SciPy's "braycurtis", "canberra", "chebyshev", "cityblock", "correlation",
            "cosine", "dice", "euclidean", "hamming", "jaccard", "jensenshannon", "mahalanobis",
            "rogerstanimoto", "russellrao", "seuclidean", "sokalsneath", "sqeuclidean" or "yule".
            Or any JAX function of two rows that gives a scalar, which is compiled as for
            `pair_reduce`.
        w: The features' weights (..., d), none negative, for the metrics that take them in SciPy.
        V: The features' variances (..., d), for "seuclidean". By default, those of all the rows.
        VI: The inverse covariance (..., d, d), for "mahalanobis". By default, that of all the rows.
        dtype: Of the result. float32 keeps the distances of half-precision inputs unrounded.
        box: As in `build_tree`, and so is `periodic`. Each distance is then to the nearest image.
            It needs a metric and a dimension that a tree serves.

    Returns:
        An array of shape (..., n, m).

    >>> jaxops15.cdist(jnp.array([[0.0, 0.0], [3.0, 4.0]]), jnp.array([[3.0, 4.0]]))
    Array([[5.],
           [0.]], dtype=float32)
    """
    spec, parameter = users.read("cdist", p, metric, dtype, w, V, VI, True, x1=x1, x2=x2)
    if boxes := nearest.read(spec, parameter, x1, box, periodic):
        return nearest.distances(spec, boxes, x1, x2)
    return (users.cdist if spec.metric == "function" else _cdist)(spec, parameter, x1, x2)


@jax.jit(static_argnums=0)
def _cdist(spec: Spec, parameter: ArrayLike | None, x1: ArrayLike, x2: ArrayLike) -> Array:
    x1, x2, w, call, dtype, _ = operands.prepare(
        spec, shapes.as_rows(spec, x1=x1, x2=x2), parameter
    )
    return arguments.rounded(kernels.distances(x1, x2, *w, call=call), dtype)


@entry.public
def pdist(
    x: ArrayLike,
    p: float | Metric = 2.0,
    *,
    metric: Metric | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    box: Box | None = None,
    periodic: Periodic = True,
) -> Array:
    """Distances between distinct rows. Like `scipy.spatial.distance.pdist` and `torch.pdist`.

    It does half the work of `cdist(x, x)`, and takes the same options.

    Args:
        x: Shape (..., n, d).

    Returns:
        Shape (..., n (n - 1) / 2), in the order (0, 1), (0, 2), ..., (1, 2), ...

    >>> jaxops15.pdist(jnp.array([[0.0], [1.0], [5.0]]))
    Array([1., 5., 4.], dtype=float32)
    """
    spec, parameter = users.read("pdist", p, metric, dtype, w, V, VI, True, x=x)
    if boxes := nearest.read(spec, parameter, x, box, periodic):
        return triangles.to_condensed(nearest.distances(spec, boxes, x, x))
    if spec.metric == "function":
        return triangles.to_condensed(users.cdist(spec, parameter, x, x))
    return _pdist(spec, parameter, x)


@jax.jit(static_argnums=0)
def _pdist(spec: Spec, parameter: ArrayLike | None, x: ArrayLike) -> Array:
    x, same, w, call, dtype, _ = operands.prepare(spec, shapes.as_rows(spec, x=x), parameter)
    return arguments.rounded(
        kernels.condensed(x, jax.lax.stop_gradient(same), *w, call=call), dtype
    )


@entry.public
def paired_distances(
    x1: ArrayLike,
    x2: ArrayLike,
    p: float | Metric = 2.0,
    *,
    metric: Metric | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    box: Box | None = None,
    periodic: Periodic = True,
) -> Array:
    """The distance of each row to the matching row. Like scikit-learn's `paired_distances`.

    It takes `cdist`'s options, but never estimates `V` or `VI`. Their batch dimensions, and `w`'s,
    are the ones ahead of the rows, as in `cdist`.

    Args:
        x1: Shape (..., n, d), or (d,) for one point.
        x2: Likewise. The rows broadcast too, so one point may stand against many.

    Returns:
        An array of shape (..., n).

    >>> jaxops15.paired_distances(jnp.array([[3.0, 4.0], [1.0, 1.0]]), jnp.array([[0, 0], [1, 3]]))
    Array([5., 2.], dtype=float32)
    """
    spec, parameter = users.read("paired_distances", p, metric, dtype, w, V, VI, x1=x1, x2=x2)
    if boxes := nearest.read(spec, parameter, x1, box, periodic):
        return nearest.distances(spec, boxes, x1, x2, paired=True)
    return (users.paired if spec.metric == "function" else _paired)(spec, parameter, x1, x2)


@jax.jit(static_argnums=0)
def _paired(spec: Spec, parameter: ArrayLike | None, x1: ArrayLike, x2: ArrayLike) -> Array:
    arrays = shapes.as_rows(spec, least_rank=1, x1=x1, x2=x2)
    arguments.require_broadcastable(
        spec.function, "leading shape", {k: a.shape[:-1] for k, a in arrays.items()}
    )
    if parameter is not None and max(a.ndim for a in arrays.values()) > 1:  # It serves all rows.
        name = str(catalog.CATALOG[spec.metric].parameter)
        (parameter,) = arguments.as_arrays(spec.function, **{name: parameter}).values()
        if (batch := parameter.ndim - (2 if name == "VI" else 1)) > 0:
            parameter = jax.numpy.expand_dims(parameter, batch)
    lone_rows = {name: a[..., None, :] for name, a in arrays.items()}
    x1, x2, w, call, dtype, _ = operands.prepare(spec, lone_rows, parameter)
    return arguments.rounded(kernels.paired(x1, x2, *w, call=call)[..., 0, 0], dtype)
