"""A call of every public function. Whatever must be done with all of them reads this table.

A row gives an op its tests of values, gradients, modes, sharding and kinds of array. It is also
its workload in the slow checks, and the source of its saved programs.
"""

import functools
import re

import exact
import formulas
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pairwise import dense
from table_row import Op, in_one, positive, with_derivatives
from table_space import SPACE

import jaxops15

bce = jaxops15.binary_cross_entropy_with_logits
# Those that take arrays, or make a function that does.
FUNCTIONS = [n for n in jaxops15.__all__ if n.islower() and n not in ("info", "export_checks")]


def bce_op(name, reduce, kernel, bound, **options):
    def plain(x, y, w, pos):
        return reduce(w * (pos * y * jax.nn.softplus(-x) + (1 - y) * jax.nn.softplus(x)))

    return Op(
        name,
        lambda x, y, w, pos: bce(x, y, w, pos_weight=pos, **options),
        {
            "input": ("nk", -6, 6),
            "target": ("nk", 0, 1),
            "weight": ("n1", 0.5, 2),
            "pos_weight": ("k", 0.5, 2),
        },
        plain,
        lambda *args: reduce(exact.bce(*args)),
        bound,
        (kernel, *(f"bce_grad_{k}" for k in ("input", "target", "weight", "pos_weight"))),
    )


def cdist_op(name, **metric):
    def plain(x, y):
        delta = x[..., :, None, :] - y[..., None, :, :]
        if "metric" in metric:
            return (delta**2).sum(-1)
        return jnp.linalg.norm(delta, metric["p"], axis=-1)

    return Op(
        name,
        functools.partial(jaxops15.cdist, **metric),
        {"x1": ("nd", -2, 2), "x2": ("md", -2, 2)},
        plain,
        functools.partial(exact.cdist, **metric),
        exact.distance_bound(**metric),
        ("cdist", "cdist_vjp_x1", "cdist_vjp_x2"),
    )


def addcmul_formula(input, tensor1, tensor2, value):
    return input + value * tensor1 * tensor2


# One of each operator, and one of each kind of result: what the costlier tests run on.
MAIN = [
    Op(
        "atanh",
        jaxops15.atanh,
        {"x": ("nk", -0.95, 0.95)},
        jnp.arctanh,
        lambda x: np.arctanh(exact.wide(x)),
        2 * 2.0**-23,
        ("atanh", "atanh_grad"),
    ),
    Op(
        "reciprocal",
        jaxops15.reciprocal,
        {"x": ("nk", 0.2, 5)},
        jnp.reciprocal,
        lambda x: 1 / exact.wide(x),
        2.0**-24,
        ("reciprocal", "reciprocal_grad"),
    ),
    Op(
        "addcmul",
        lambda a, b, c, value: jaxops15.addcmul(a, b, c, value=value),
        {
            "input": ("k", 0.5, 2),
            "tensor1": ("nk", 0.5, 2),
            "tensor2": ("n1", 0.5, 2),
            "value": ("", 0.5, 2),
        },
        addcmul_formula,
        lambda *args: addcmul_formula(*map(exact.wide, args)),
        3 * 2.0**-24,
        ("addcmul", "sum", "addcmul_grad", "addcmul_grad", "addcmul_grad"),
    ),
    bce_op(bce.__name__, lambda a: a.mean(), "bce_mean", 2e-6),
    cdist_op("cdist", p=2),
]
OPS = [
    *MAIN,
    bce_op("bce-none", lambda a: a, "bce", 1e-6, reduction="none"),
    bce_op("bce-sum-rows", lambda a: a.sum(-1), "bce", 2e-6, reduction="sum", axis=-1),
    bce_op("bce-mean-columns", lambda a: a.mean(0), "bce_mean", 2e-6, axis=0),
    cdist_op("cdist-sqeuclidean", metric="sqeuclidean"),
    *(cdist_op(f"cdist-{p}", p=p) for p in (0.5, 1, 1.5, 3, 4, 5, 7, np.inf)),
]


def distance_op(name, function, formula, kernels, gathers=False, **more):
    """Its arguments are x (n, d), and those in `more`."""
    return Op(name, function, positive(x="nd", **more), formula, kernels=kernels, gathers=gathers)


def with_parameter(metric, name):
    return [
        lambda x, y, value, f=f: f(x, y, metric=metric, **{name: value})
        for f in (jaxops15.cdist, formulas.cdist)
    ]


def definite(function):
    return lambda x, y, a: function(x, y, formulas.product(a, a.T) + (a == a.T).astype(a.dtype))


PULLS = "cdist_vjp_x1", "cdist_vjp_x2"
MATERN = {"metric": "euclidean", "kernel": "matern52", "normalize": True}

# What is built on cdist's tile. `kernels` has all that a value and its gradients take.
DISTANCES = [
    distance_op(
        "knn",
        lambda x, y: jaxops15.knn(x, y, 3).distances,
        lambda x, y: formulas.nearest(x, y, 3),
        ("knn", "paired", *PULLS),
        y="md",
    ),
    distance_op(
        "kernel_matmul",
        lambda x, y, b, scale, w, v: jaxops15.kernel_matmul(
            x, y, v, log_weights=b, scale=scale, w=w, **MATERN
        ),
        lambda x, y, b, scale, w, v: formulas.matmul(x, y, b, scale, v, w=w, **MATERN),
        ("kernel_sum", "kernel_sum_vjp_x", "kernel_sum_vjp_y", "sum"),
        y="md",
        log_weights="m",
        scale="",
        w="d",
        v="mk",
    ),
    distance_op(
        "pdist", jaxops15.pdist, formulas.pdist, ("pdist", "to_square", PULLS[0]), gathers=True
    ),
    distance_op(
        "correlation",
        *with_parameter("correlation", "w"),
        ("cdist", "paired", *PULLS, "sum"),
        y="md",
        w="d",
    ),
    distance_op(
        "mahalanobis",
        *map(definite, with_parameter("mahalanobis", "VI")),
        ("cdist", "paired", *PULLS),
        y="md",
        VI="dd",
    ),
    distance_op(
        "paired_distances", jaxops15.paired_distances, formulas.paired, ("paired", *PULLS), y="nd"
    ),
    distance_op(
        "kernel_logsumexp",
        lambda x, y, b, scale: jaxops15.kernel_logsumexp(
            x, y, b, scale=scale, metric="sqeuclidean"
        ),
        functools.partial(formulas.logsumexp, metric="sqeuclidean"),
        ("kernel_sum", "kernel_sum_vjp_x", "kernel_sum_vjp_y", "sum"),
        y="md",
        log_weights="m",
        scale="",
    ),
]


def like_jax(name, call, plain=None, **dimensions):
    """`call(f, *arrays)` takes our function, or the one of that name in JAX."""
    plain = plain or getattr(jnp if hasattr(jnp, name) else jax.lax, name)
    ours, plain = (functools.partial(call, f) for f in (getattr(jaxops15, name), plain))
    return Op(name, ours, positive(**dimensions or {"a": "nd"}), in_one(plain), joins=True)


def along_rows(f, a):
    return f(a, axis=1)


def edges():
    return jax.lax.iota("float32", 512) / 256


ROWS = [
    *(like_jax(name, along_rows) for name in ("sort", "argsort", "argmax", "argmin", "cumsum")),
    *(like_jax(name, along_rows) for name in ("median", "nanmedian")),
    *(like_jax(name, lambda f, a: f(a, 0.375, axis=1)) for name in ("quantile", "nanquantile")),
    like_jax("sort_key_val", lambda f, *pair: f(*pair), keys="nd", values="nd"),
    like_jax("top_k", lambda f, a: f(a, 2)),
    like_jax("mean_var", along_rows, lambda a, axis: (a.mean(axis), a.var(axis))),
    like_jax("searchsorted", lambda f, v: f(edges(), v)),
    like_jax("squareform", lambda f, a: f(a), lambda a: a[np.triu_indices(len(a), 1)], a="nn"),
]


def bell(a, b):
    return 1 / (1 + ((a - b) ** 2).sum())


FORMULAS = [
    Op(
        "elementwise",
        jaxops15.elementwise(["x"], "while (x > 0.25) x /= 2; return x;", name="halved"),
        positive(x="nk"),
        lambda x: x / 2 ** jnp.maximum(jnp.ceil(jnp.log2(4 * x)), 0),
        has_reference=False,
    ),
    Op(
        "pair_reduce",
        functools.partial(jaxops15.pair_reduce, bell),
        positive(x="n3", y="m3"),
        functools.partial(dense, bell),
    ),
]

EVERYTHING = OPS + DISTANCES + ROWS + FORMULAS + SPACE


def each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name)


def named(*names):
    rows = {op.name: op for op in EVERYTHING}
    assert set(names) <= set(rows), f"the table has no row for {set(names) - set(rows)}"
    return [rows[name] for name in names]


@functools.cache
def targets_of(name):
    """Those that a row and its derivatives call on the CPU."""
    (op,) = named(name)
    types = (jax.ShapeDtypeStruct(shape, "float32") for shape in op.shapes())
    text = jax.jit(with_derivatives(op.function, order=2)).lower(*types).as_text()
    return set(re.findall(r"custom_call @(jaxops15_\w+)", text))


PUBLIC = named(*FUNCTIONS)  # Each function has a row of its own name.
# These reach all targets.
EVERY_KERNEL = PUBLIC + named("bce-none", "radius_reduce by blocks", "pair_histogram of all pairs")
MAIN_DISTANCES = named("knn", "kernel_logsumexp")
