"""No intermediate leaves the range: every metric, at random scales of its rows and parameter."""

import functools

import exact
import formulas
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from formulas import BOOLEAN, CONTINUOUS, COUNTING, WEIGHTED
from plugins.sharing import once

import jaxops15

TRIALS, N, D = 200, 3, 9
NORMS = {"euclidean": 2, "sqeuclidean": 2, "cityblock": 1, "seuclidean": 2, "mahalanobis": 2}

# A metric, its parameter if it is given one, and p.
CASES = [(m, "", 2) for m in CONTINUOUS if m != "minkowski"]
CASES += [(m, "w", 2) for m in WEIGHTED + COUNTING if m != "minkowski"]
CASES += [("minkowski", name, p) for name in ("", "w") for p in (0.05, 0.9, 2.5, 40)]
CASES += [("seuclidean", "V", 2), ("mahalanobis", "VI", 2)]
each_case = pytest.mark.parametrize(("metric", "parameter", "p"), CASES)


def draw(metric, parameter, p, dtype, margin=0):
    """Trials of x, y and the parameter. No exponent is within `margin` of the range's ends."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)

    def exponents(low, high, *shape):  # The ends themselves are common.
        return np.clip(np.round(rng.uniform(low - 9, high + 9, (TRIALS, *shape))), low, high)

    # Differences must be in range too, so entries are multiples of 2^-8 and below 2. Those of
    # x are odd, and y's even, since JAX's own slope of |0| is 1.
    low, high = info.minexp + 8 + margin, info.maxexp - 3 - margin
    if (metric, parameter) == ("braycurtis", "w"):  # So must their products with the weights.
        low += 30
    rows = rng.integers(1, 256, (TRIALS, 2 * N + D, D)) / 128
    rows[:, :N] += 1 / 256
    if metric in COUNTING:
        rows = rows // 1
    elif metric != "jensenshannon":
        rows *= rng.choice([-1, 1, 1], rows.shape)
    scales = exponents(low, high, 1, 1) + np.zeros(D)
    weights = exponents(info.minexp + margin, info.maxexp - 1 - margin, 1) + np.zeros(D)
    degree = p if metric == "minkowski" else NORMS.get(metric)
    if degree and (parameter or metric in ("seuclidean", "mahalanobis")):
        # Features have units of their own, and in half of the trials the parameter undoes them.
        scales = np.clip(scales + exponents(-60, 60, 1, D), low, high)
        undone = (1 if parameter == "V" else -1) * degree * scales[:, 0] + min(p, 1) * weights / 2
        weights[::2] = np.round(undone[::2])
    elif parameter:
        weights -= exponents(0, 30, D)
    weights = np.clip(weights, info.minexp + margin, info.maxexp - 1 - margin)
    value = np.ldexp(rng.uniform(1, 1.99, weights.shape), weights.astype(int))
    if parameter == "VI":
        roots = np.sqrt(value)
        value = (np.eye(D) * 0.95 + 0.05) * roots[:, None] * roots[..., None]
        value = np.where(value < info.tiny, 0, value)
    rows = np.ldexp(rows, scales.astype(int)).astype(dtype)
    return rows[:, :N], rows[:, N:], value.astype(dtype)


def counted(x, y, metric, w):
    a, b = (x != 0)[..., :, None, :], (y != 0)[..., None, :, :]
    both, f, s, z = ((w * (i & j)).sum(-1) for i in (a, ~a) for j in (b, ~b))
    above, below = {
        "dice": (f + s, 2 * both + f + s),
        "hamming": (f + s, both + f + s + z),
        "jaccard": (f + s, both + f + s),
        "rogerstanimoto": (2 * (f + s), both + z + 2 * (f + s)),
        "russellrao": (f + s + z, both + f + s + z),
        "sokalsneath": (2 * (f + s), both + 2 * (f + s)),
        "yule": (2 * f * s, both * z + f * s),
    }[metric]
    return above / (below + (below == 0) * (metric in ("jaccard", "yule")))


def textbook(metric, parameter, p, x, y, value):
    """For a type whose range is far wider than the inputs'."""
    xp = formulas.namespace(x, y, value)
    if metric in COUNTING:
        return counted(x, y, metric, value[:, None, None])
    if metric == "minkowski":  # Even that range cannot hold a 40th power.
        logs = p * xp.log(abs(x[:, :, None] - y[:, None]))
        logs += xp.log(value)[:, None, None] if parameter else 0
        peak = formulas.peak_of(logs)
        return xp.exp((xp.log(xp.exp(logs - peak).sum(-1)) + peak[..., 0]) / p)
    if not parameter and metric in ("seuclidean", "mahalanobis"):
        rows = xp.concatenate([x, y], 1)
        rows = (rows - rows.mean(1, keepdims=True)) / rows.std(1, ddof=1, keepdims=True)
        if metric == "mahalanobis":  # Gram and Schmidt, twice.
            columns = []
            for column in xp.moveaxis(rows, 2, 0):
                for other in columns * (2 if xp is np else 1):
                    column = column - other * (column * other).mean(1, keepdims=True) / other.var(
                        1, keepdims=True
                    )
                columns.append(column / column.std(1, ddof=1, keepdims=True))
            rows = xp.stack(columns, 2)
        return formulas.cdist(rows[:, :N], rows[:, N:])
    options = {parameter: value[:, None] if parameter == "VI" else value[:, None, None]}
    return formulas.cdist(x, y, metric=metric, **(options if parameter else {}))


def ours(function, metric, parameter, p, *rows, value):
    return function(*rows, p=p, metric=metric, **({parameter: value} if parameter else {}))


@functools.cache
def every_function(metric, parameter, p):
    def results(x, y, value):
        run = lambda f, *rows: ours(f, metric, parameter, p, *rows, value=value)  # noqa: E731
        condensed = run(jaxops15.pdist, jnp.concatenate([x, y], 1))
        all_pairs = [run(jaxops15.cdist, x, y), jaxops15.squareform(condensed)[:, :N, N:]]
        if not parameter and metric in ("seuclidean", "mahalanobis"):
            return all_pairs
        distances, indices = run(functools.partial(jaxops15.knn, k=y.shape[1]), x, y)
        paired = run(jaxops15.paired_distances, x.repeat(y.shape[1], 1), jnp.tile(y, (1, N, 1)))
        in_order = jnp.take_along_axis(distances, jaxops15.argsort(indices), -1)
        return *all_pairs, in_order, paired.reshape(distances.shape)

    return jax.jit(results)


@each_case
@pytest.mark.arithmetic
@pytest.mark.cases(emulated=20, reference=12)
@pytest.mark.halved
def test_distances(metric, parameter, p, wide_dtype, backend):
    args = once(lambda: draw(metric, parameter, p, wide_dtype))
    with np.errstate(all="ignore"):
        expected = scale = once(lambda: textbook(metric, parameter, p, *map(exact.wide, args)))
        if metric == "dot":
            scale = -textbook(metric, parameter, p, *(abs(exact.wide(a)) for a in args))
    if metric in ("correlation", "cosine", "jensenshannon"):
        scale = expected + 0.1 * np.sqrt(expected)
    elif metric == "mahalanobis":
        scale = expected + 0.1 * expected.max((1, 2), keepdims=True)
    # Terms that are flushed to zero would show in a result at the very bottom of the range.
    info = np.finfo(wide_dtype)
    normal = (scale > info.tiny * 1e6) & (scale < info.max / 2)
    if wide_dtype == "float64":
        normal &= scale > info.tiny / info.eps * D
    assert normal.mean() > 0.2
    for actual in every_function(metric, parameter, p)(*args):
        bound = exact.distance_bound(p)
        exact.assert_within(np.asarray(actual)[normal], expected[normal], bound, scale[normal])


def in_range(a):
    return (abs(a) > 1e-30) & (abs(a) < 1e30)


def pulled_back(function):
    """Each trial's gradients of one distance."""
    return jax.jit(jax.grad(lambda *args: function(*args)[:, 0, 0].sum(), (0, 1, 2)))


@functools.cache
def our_gradients(metric, parameter, p):
    return pulled_back(lambda x, y, v: ours(jaxops15.cdist, metric, parameter, p, x, y, value=v))


@functools.cache
def true_gradients(metric, parameter, p):
    args = draw(metric, parameter, p, "float32", margin=8)
    with jax.enable_x64(), jax.default_device("cpu"), np.errstate(all="ignore"):
        function, wide = functools.partial(textbook, metric, parameter, p), [*map(np.float64, args)]
        return (
            args,
            np.float64(function(*wide)[:, 0, 0]),
            jax.device_get(pulled_back(function)(*wide)),
        )


@each_case
@pytest.mark.arithmetic
@pytest.mark.cases(emulated=12, reference=8)
@pytest.mark.halved
def test_gradients(metric, parameter, p, backend):
    """An entry times its argument has the distance's unit, whatever the feature's own is."""
    args, distances, expected = true_gradients(metric, parameter, p)
    usable = in_range(distances)
    if p < 1:  # The slope is a power of these ratios.
        usable &= in_range(
            np.float64(args[0][:, 0] - args[1][:, 0]) / distances.clip(1e-99)[:, None]
        ).all(1)
    assert usable.mean() > 0.1
    actual = our_gradients(metric, parameter, p)(*args)
    for argument, a, e in zip(args, actual, expected, strict=True):
        units = abs(np.float64(argument))
        if argument is not args[2]:
            units = abs(np.float64(args[1])).max(1, keepdims=True)
        a, e, units, rest = np.float64(a)[usable], e[usable], units[usable], tuple(range(1, e.ndim))
        sizes = np.maximum(abs(e * units).sum(rest), abs(distances[usable]))
        # An entry may overflow where the error that is allowed for it would.
        judged = (in_range(e) | (e == 0)) & (np.expand_dims(sizes, rest) < 1e36 * units)
        errors = np.where(judged, abs(a - e) * units, 0).max(rest)
        np.testing.assert_array_less(errors / sizes, 1e-4 / min(p, 1))


def test_small_weights_at_a_small_order(backend):
    result = jaxops15.cdist(np.ones((1, 128)), np.zeros((1, 128)), 0.05, w=np.full(128, 1 / 128))
    np.testing.assert_allclose(result, 1, 1e-5)


def test_huge_variances(backend):
    column = np.array([[0], [1], [2.0]])
    np.testing.assert_allclose(jaxops15.pdist(column * 1e20, metric="seuclidean"), [1, 2, 1], 1e-6)
    result = jaxops15.pdist(column[:2] * 1e19, metric="seuclidean", V=np.array([1e38]))
    np.testing.assert_allclose(result, 1, 1e-6)


@pytest.mark.parametrize("w", [[1e20] * 4, [3e38] * 4, [1e-30] * 4, [1e-30, 1e-30, 1, 1]], ids=str)
def test_yule_multiplies_counts_of_any_size(w, backend):
    x = np.array([[1, 1, 0, 0], [0, 1, 1, 0]])
    np.testing.assert_allclose(jaxops15.pdist(x, metric="yule", w=np.array(w)), 1, 1e-6)


@pytest.mark.parametrize("metric", BOOLEAN)
def test_a_huge_weight_does_not_flush_a_tiny_one(metric, backend):
    x, w = np.array([[[0, 1, 1], [0, 0, 1]]]), np.array([1e30, 1e-30, 3e-30])
    expected = counted(x, x, metric, w)
    np.testing.assert_allclose(jaxops15.cdist(x, x, metric=metric, w=w), expected, 1e-6, 1e-38)
