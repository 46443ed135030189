"""pair_reduce: its reductions, masks, types and errors. A fallback's warning fails any test."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pairwise import REDUCTIONS, all_pairs, dense, gaussian, in_float64, pull, rows
from plugins.sharing import expected_of, jit_once
from probes import assert_trees_close, kernels_in
from processes import run_code

import jaxops15
from jaxops15 import pair_reduce
from jaxops15._jit import cpu_compiler


def two_values(a, b):
    return {"near": gaussian(a, b), "along": a[:2] * b[1:]}


def product(a, b):
    return a * b


@pytest.mark.parametrize("reduce", ["sum", "logsumexp", "min", "argmin"])
@pytest.mark.cases(reference=math.inf)
@pytest.mark.every_lowering
def test_every_shape_of_the_work(reduce, backend, rng):
    for n, m in (1, 1), (3, 2100), (70, 131):
        x, y = rows(rng, (n, 3), (m, 3))
        ours = jit_once(lambda x, y: pair_reduce(two_values, x, y, reduce))
        assert_trees_close(
            ours(x, y), expected_of(lambda *a: dense(two_values, *a, reduce), x, y), 2e-6
        )
    assert kernels_in(ours, x, y) == ["pair_formula"] * (backend != "reference")


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.halved
def test_float64(reduce, platform, rng):
    with jax.enable_x64(True):
        x, y = rows(rng, (21, 3), (150, 3), dtype="float64")
        ours = pair_reduce(two_values, x, y, reduce)
        assert_trees_close(ours, expected_of(lambda *a: dense(two_values, *a, reduce), x, y), 4e-15)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_types_round_once(half, rng):
    x, y = (jnp.asarray(a, half) for a in rows(rng, (9, 3), (500, 3)))
    wide = pair_reduce(two_values, x.astype("float32"), y.astype("float32"))
    expected = jax.tree.map(lambda a: a.astype(half), wide)
    assert_trees_close(pair_reduce(two_values, x, y), expected, 0)


@pytest.mark.arithmetic
def test_a_long_sum_stays_accurate(backend):
    # Plain JAX takes a prime number of rows one at a time.
    m = 30_011 if backend == "reference" or "emulated" in backend else 3_000_000
    total = pair_reduce(product, np.float32([1]), np.full(m, 0.1, "float32"))
    np.testing.assert_allclose(total, m * np.float64(np.float32(0.1)), rtol=2e-6)


def test_constants_keep_their_64_bits():
    x, y = np.ones(1, "float32"), np.ones(3000, "float32")
    assert pair_reduce(lambda a, b: a * (jnp.uint32(2**30) * 2).astype("float32"), x, x) == 2.0**31
    with jax.enable_x64():
        assert pair_reduce(lambda a, b: 10**6, x, y) == 3 * 10**9
        assert pair_reduce(lambda a, b: a * (jnp.int64(2**30) * 4).astype("float32"), x, x) == 2**32


def test_ties_go_to_the_lower_index_and_nan_comes_last(platform):
    x, y = np.float32([1, -1, np.nan]), np.float32([np.nan, 2, 5, 2, 5, np.nan])
    found = {k: pair_reduce(product, x, y, k) for k in REDUCTIONS}
    np.testing.assert_array_equal(found["argmin"], [1, 2, 0])
    np.testing.assert_array_equal(found["argmax"], [2, 1, 0])
    np.testing.assert_array_equal(found["min"], [2, -5, np.nan])
    np.testing.assert_array_equal(found["max"], [5, -2, np.nan])
    assert np.isnan([found["sum"], found["logsumexp"]]).all()


@pytest.mark.parametrize("m", [300, 9000])
def test_a_far_greater_logit_does_not_hide_an_earlier_nan(platform, m):
    logits, origin = np.zeros(m, "float32"), np.zeros((m, 1), "float32")
    logits[0], logits[-1] = np.nan, 1e3
    assert np.isnan(pair_reduce(product, np.float32([1]), logits, "logsumexp"))
    assert np.isnan(jaxops15.kernel_logsumexp(origin[:1], origin, logits, metric="dot"))
    options = {"log_weights": logits, "metric": "dot", "normalize": True}
    assert np.isnan(jaxops15.kernel_matmul(origin[:1], origin, origin + 1, **options))


def test_logsumexp_of_extremes(platform):
    x, y = np.float32([1, -1, 0]), np.float32([1e30, -1e30, 3])
    np.testing.assert_allclose(
        pair_reduce(product, x, y, "logsumexp"), [1e30, 1e30, np.log(3)], rtol=1e-6
    )
    infinite = pair_reduce(product, x[:2], np.float32([np.inf, np.inf]), "logsumexp")
    np.testing.assert_array_equal(infinite, [np.inf, -np.inf])


@pytest.mark.parametrize("reduce", ["sum", "logsumexp", "max", "argmax"])
@pytest.mark.cases(emulated=math.inf, reference=math.inf)
@pytest.mark.halved
def test_no_pairs(reduce, platform):
    x = np.ones(3, "float32")
    nothing = {"sum": 0, "logsumexp": -np.inf, "max": -np.inf}
    for y, where in (x[:0], np.ones(0, bool)), (x * np.nan, np.zeros(3, bool)):
        found = pair_reduce(product, x, y, reduce, where=where)
        np.testing.assert_array_equal(found, [nothing.get(reduce, len(y))] * 3)
    assert pair_reduce(product, x[:0], x, reduce).shape == (0,)


def test_no_values():
    x = np.ones((3, 2), "float32")
    assert pair_reduce(lambda a, b: a[:0], x, x).shape == (3, 0)
    assert pair_reduce(lambda a, b: None, x, x) is None
    empty, count = pair_reduce(lambda a, b: (a[:0], 1), x, x)
    assert (empty.shape, count.tolist()) == ((3, 0), [3, 3, 3])


@pytest.mark.parametrize("reduce", ["sum", "logsumexp", "min"])
@pytest.mark.cases(emulated=1)
@pytest.mark.halved
def test_a_pair_that_is_left_out_adds_to_no_derivative(reduce, platform, rng):
    (x,), where = rows(rng, (12, 3)), np.arange(12) % 4 > 0
    spoilt = np.where(where[:, None], x, np.nan)
    others = np.array([[j for j in np.flatnonzero(where) if j != i][:8] for i in range(12)])
    last = ~where  # Those rows have nine others.

    def ours(x, y):
        return pair_reduce(pull, x, y, reduce, where=where, exclude_self=True)[~last]

    def plain(x, y):
        return jax.vmap(lambda a, j: dense(pull, a[None], jnp.asarray(y)[j], reduce)[0])(
            x[~last], others[~last]
        )

    def summary(f, y):
        gradient = jax.grad(lambda x, y: jnp.sin(f(x, y)).sum(), (0, 1))
        return f(x, y), jax.jvp(gradient, (x, y), (x[::-1], x * 2))

    assert_trees_close(
        jax.jit(lambda: summary(ours, spoilt))(), expected_of(lambda: summary(plain, x)), 1e-4
    )


@pytest.mark.parametrize("reduce", ["sum", "logsumexp", "max"])
@pytest.mark.cases(emulated=1)
@pytest.mark.halved
def test_a_masked_query_is_empty_and_adds_to_no_derivative(reduce, platform, rng):
    (x, y), asked = rows(rng, (6, 3), (7, 3)), np.arange(6) < 4
    padded = np.where(asked[:, None], x, np.nan)

    def summary(reducing, x, seed):
        found, pullback = jax.vjp(
            lambda x, y, w: reducing(lambda a, b: w * gaussian(a, b), x, y, reduce), x, y, 2.0
        )
        return found, *pullback(seed)

    ours = functools.partial(summary, functools.partial(pair_reduce, query_where=asked))
    found, dx, *rest = jax.jit(ours)(padded, padded[:, 0])
    expected = expected_of(functools.partial(summary, dense), x[:4], x[:4, 0])
    assert_trees_close((found[:4], dx[:4], *rest), expected)
    np.testing.assert_array_equal(found[4:], 0 if reduce == "sum" else -np.inf)
    np.testing.assert_array_equal(dx[4:], 0)


def test_a_row_whose_cotangent_is_zero_may_hold_nan(platform, rng):
    x, y = rows(rng, (5, 3), (7, 3))
    padded = np.concatenate([x, np.full((2, 3), np.nan, "float32")])
    ours = jax.grad(lambda y: pair_reduce(gaussian, padded, y)[:5].sum())(y)
    assert_trees_close(ours, jax.grad(lambda y: dense(gaussian, x, y).sum())(y))


def test_pytrees_with_integers_and_booleans(platform, rng):
    strengths = np.float32(rng.uniform(size=(3, 3)))

    def f(a, b):
        (at, kind), near = a, ((a[0] - b["at"]) ** 2).sum() < 2
        energy = strengths[kind, b["kind"]] * gaussian(at, b["at"])
        return jnp.where(b["active"], energy, 0), near & (kind == b["kind"]), b["kind"] * 2**24 + 1

    x = *rows(rng, (19, 3)), rng.integers(3, size=19)
    y = {"at": rows(rng, (40, 3))[0], "kind": np.int8(rng.integers(3, size=40))}
    y |= {"active": rng.uniform(size=40) < 0.5, "kind": np.int32(y["kind"])}
    strengths = jnp.asarray(strengths)
    for reduce in "sum", "max":
        assert_trees_close(pair_reduce(f, x, y, reduce), dense(f, x, y, reduce), 1e-6)


def test_a_new_value_compiles_nothing(rng, monkeypatch):
    x, y = rows(rng, (8, 3), (9, 3))

    def smoothed(width):
        return lambda a, b: 1 / (1 + ((a - b) ** 2).sum() / width)

    traced = jax.jit(lambda width: pair_reduce(smoothed(width), x, y))
    traced(3.0), pair_reduce(smoothed(3.0), x, y)
    monkeypatch.delattr(cpu_compiler.SystemCompiler, "compile")
    assert_trees_close(traced(0.7), dense(smoothed(0.7), x, y))
    assert_trees_close(pair_reduce(smoothed(0.7), x[:5], y), dense(smoothed(0.7), x[:5], y))


def test_long_rows_and_a_network(platform, rng):
    x, y, first, second = rows(rng, (20, 128), (30, 128), (128, 8), (8, 2))

    def f(weights):
        return lambda a, b: jax.nn.gelu((a - b) @ weights[0] / 16) @ weights[1]

    def summary(reduce):
        loss = lambda weights, x, y: jnp.sin(reduce(f(weights), x, y) / 30).sum()  # noqa: E731
        return jax.value_and_grad(loss, (0, 1))

    arguments = (first, second), x, y
    if platform.startswith("cuda"):  # A GPU's code is never rolled into loops.
        arguments = (first[:16], second), x[:, :16], y[:, :16]
    assert_trees_close(summary(pair_reduce)(*arguments), in_float64(summary(dense), *arguments))


@pytest.mark.arithmetic
def test_the_same_bits_on_any_number_of_threads():
    source = """
        import os, sys
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
        import hashlib, jax.numpy as jnp, numpy as np, jaxops15
        x = np.random.default_rng(0).normal(size=(100_000, 3)).astype("float32")
        for n in 5, 700:
            sums = jaxops15.pair_reduce(lambda a, b: jnp.sin(a - b), x[:n], x)
            print(hashlib.sha256(np.asarray(sums)).hexdigest())
    """
    assert run_code(source, 1) == run_code(source, 64)


def by_sorting(a, b):
    return jnp.sort(a * b)[1]


def by_iterating(a, b):
    return jax.lax.while_loop(lambda r: r < 9, lambda r: 2 * r, 1 + gaussian(a, b))


def by_complex_numbers(a, b):
    return jnp.exp(1j * a @ b).real


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (by_sorting, "it uses sort"),
        (by_iterating, "a loop whose length is not static"),
        (by_complex_numbers, "(complex64|uses real)"),
    ],
)
def test_what_cannot_be_compiled_runs_with_one_warning(f, cause, rng):
    x, y = rows(rng, (8, 3), (9, 3))
    line = f"test_pair_reduce.py:{f.__code__.co_firstlineno + 1}"
    with pytest.warns(RuntimeWarning, match=f"{f.__name__} at .*{cause}.*{line}"):
        assert_trees_close(pair_reduce(f, x, y), dense(f, x, y))
    assert_trees_close(pair_reduce(f, y, x, "max"), dense(f, y, x, "max"))


def test_without_a_compiler_memory_stays_linear(monkeypatch, rng):
    monkeypatch.setenv("CXX", "absent++")

    def f(a, b):
        return jnp.cosh(a - b).prod()

    gradient = jax.jit(jax.grad(lambda x, y: jnp.log(pair_reduce(f, x, y)).sum(), (0, 1)))
    x, y = rows(rng, (8, 3), (9, 3))
    with pytest.warns(RuntimeWarning, match=re.escape("CXX names 'absent++'")) as warned:
        ours = gradient(x, y)
    assert len(warned) == 1
    assert_trees_close(ours, jax.grad(lambda x, y: jnp.log(dense(f, x, y)).sum(), (0, 1))(x, y))
    large = jax.ShapeDtypeStruct((50_001, 3), "float32")
    assert gradient.lower(large, large).compile().memory_analysis().temp_size_in_bytes < 40e6


X = np.ones((4, 3), "float32")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pair_reduce("rbf", X, X), TypeError, "f must be a function, not str"),
        (lambda: pair_reduce(gaussian, X, X, "mean"), ValueError, "reduce.*'mean'"),
        (lambda: pair_reduce(gaussian, (X, X[:2]), X), ValueError, r"of x.*\(4, 3\), \(2, 3\)"),
        (lambda: pair_reduce(gaussian, X, 2.0), ValueError, "of y.*Close over"),
        (lambda: pair_reduce(gaussian, X, {}), ValueError, "of y"),
        (lambda: pair_reduce(gaussian, X, {"name": "C"}), TypeError, r"y\['name'\] must be an"),
        (lambda: pair_reduce(gaussian, X * 1j, X), TypeError, "x.*complex"),
        (lambda: pair_reduce(lambda a, b: a * 1j, X, X), TypeError, "real and imaginary"),
        (lambda: pair_reduce(gaussian, X, X, where=X[:, 0]), TypeError, "where.*bool"),
        (lambda: pair_reduce(gaussian, X, X, where=X @ X.T > 0), ValueError, r"shape \(4,\)"),
        (lambda: pair_reduce(gaussian, X, X, query_where=X > 0), ValueError, "query_where.* of x"),
        (lambda: pair_reduce(gaussian, X, X[:3], exclude_self=True), ValueError, "exclude_self"),
    ],
)
def test_a_wrong_call_names_its_cause(call, error, message):
    with pytest.raises(error, match=f"pair_reduce: .*{message}"):
        call()


def test_every_pair_is_given_in_order():
    x, y = np.arange(37), np.arange(200)
    found = pair_reduce(lambda a, b: (a * 1000 + b) * (b == a * 5), x, y)
    np.testing.assert_array_equal(found, all_pairs(lambda a, b: a * 1000 + b, x, y)[x, x * 5])
