"""The translation of JAX's operations to steps, against JAX itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.scipy import special
from pairwise import dense, in_float64, rows
from plugins.sharing import expected_of, jit_once, once
from probes import assert_trees_close, kernels_in
from random_functions import Case, steep

import jaxops15
from jaxops15 import pair_reduce
from jaxops15._jit import arithmetic, source
from jaxops15._jit.builder import Unsupported

pytestmark = pytest.mark.usefixtures("by_steps")

TABLE = np.arange(12, dtype="float32").reshape(4, 3) ** 1.5


@jax.custom_vjp
def clipped(a):
    return a * a


clipped.defvjp(lambda a: (a * a, a), lambda a, g: (jnp.clip(a, -1, 1) * g,))


def applied(*functions):
    return lambda a, b: [f(a[0] * b[0]) for f in functions]


def inside_one(*functions):
    return lambda a, b: [f(a[0] * b[0] / (1 + abs(a[0] * b[0]))) for f in functions]


def looked_up(a, b):
    i, j = (jnp.abs(a[0]) * 2).astype("int32"), (b[0] * 2).astype("int32")
    table = jnp.asarray(TABLE)
    return [
        table[i, j] * a[1],
        a[j],
        table.at[i].get(mode="fill", fill_value=7) * b,
        jnp.take(b, jnp.stack([i, j]), mode="clip"),
        a.at[j].add(b[1]),
        a.at[i].set(b[2]),
        lax.dynamic_slice(b, [i], [2]),
        lax.dynamic_update_slice(a, b[:2], [j]),
        nn.one_hot(j, 3) * a,
    ]


def integers(a, b):
    i, j = (a[0] * 40).astype("int32"), (b[0] * 3).astype("int32")
    whole = [i + j, i * j, -i, abs(i), i // j, i % j, lax.div(i, j), lax.rem(i, j), i**2, ~i]
    whole += [i & j, i | j, i ^ j, i << j, i >> j, lax.shift_right_logical(i, j), jnp.sign(i)]
    whole += [jnp.clip(i, -5, j), (i * 9).astype("int8") * 3, i.astype("uint8") + 200, i > j]
    whole += [lax.population_count(i.astype(t)) for t in ("int32", "uint32", "int8")]
    whole += [(a > b).sum(), (a > b).any(), (a > 0).all() ^ (i == j), jnp.argmax(a * b)]
    return [w.astype("int32") for w in whole]


def control(a, b):
    def step(total, pair):
        return total * jnp.cos(pair[0]) + pair[1], total

    return [
        lax.cond(a[0] > b[0], lambda: a * b, lambda: jnp.log(b[0] - a[0]) + a),
        lax.switch(jnp.argmin(b), [jnp.sin, jnp.cos, jnp.negative], a),
        lax.fori_loop(0, 3, lambda i, t: t * b[i] + a[i], 1.0),
        lax.scan(step, a[0], (a, b), reverse=True),
        jnp.select([a > 1, a < b], [b, a], 2.0),
    ]


def nested(a, b):
    return [
        jax.jit(lambda c: c * a)(b),
        steep(a * b),
        jax.grad(lambda c: jnp.exp(-((c - b) ** 2).sum()))(a),
        jax.hessian(lambda c: jnp.sin(c @ b[:2]))(a[:2]),
        jax.checkpoint(jnp.sin)(a * b),
        jax.vmap(jnp.multiply, (0, None))(a, b),
        lax.stop_gradient(a) * b,
        jaxops15.reciprocal(1 + a * a) * jaxops15.addcmul(a, b, b),
    ]


# Each is differentiable where the rows are.
FAMILIES = {
    "exponentials": applied(jnp.exp, jnp.exp2, jnp.expm1, jnp.sinh, jnp.cosh, jnp.tanh, nn.sigmoid),
    "logarithms": lambda a, b: [
        f(1 + (a[0] * b[0]) ** 2)
        for f in (jnp.log, jnp.log2, jnp.log10, jnp.log1p, jnp.cbrt, jnp.sqrt, lax.rsqrt)
    ],
    "angles": applied(jnp.sin, jnp.cos, jnp.arctan, jnp.arcsinh, special.erf, special.erfc),
    "inverses": inside_one(jnp.tan, jnp.arcsin, jnp.arccos, lambda c: jnp.acosh(c + 2)),
    "atanh": inside_one(jnp.arctanh),
    "powers": lambda a, b: [
        *((1 + a[0] ** 2) ** p for p in (b[0], 2.5, 1.5, -0.5, -1.5, 3.0, -3)),
        jnp.arctan2(a[0], b[0]),
        jnp.hypot(a[0], b[0]),
        jnp.logaddexp(a[0], b[0]),
    ],
    "activations": applied(
        nn.relu, nn.gelu, nn.silu, nn.softplus, nn.elu, nn.leaky_relu, nn.hard_tanh, nn.log_sigmoid
    ),
    "pieces": lambda a, b: [
        *applied(jnp.floor, jnp.ceil, jnp.round, jnp.trunc, jnp.sign, jnp.abs, jnp.square)(a, b),
        a[0] % b[0],
        jnp.fmod(a[0], b[0]),
        jnp.clip(a, -0.5, abs(b)),
        jnp.maximum(a, b) - jnp.minimum(a, b),
        jnp.copysign(a, b),
        jnp.nan_to_num(a * b),
    ],
    "algebra": lambda a, b: [
        jnp.cross(a, b),
        TABLE @ (a - b),
        jnp.einsum("i,j,kj->ik", a, b, TABLE[:2]),
        *(jnp.linalg.norm(a - b, p) for p in (1, 2, jnp.inf)),
        jnp.cross(a, b) @ (a * b),
        jnp.trace(jnp.outer(a, b)),
    ],
    "reductions": lambda a, b: [
        f(a * b)
        for f in (jnp.prod, jnp.max, jnp.var, jnp.cumsum, jnp.cumprod, nn.softmax, nn.logsumexp)
    ],
    "moves": lambda a, b: [
        a[::-1] * jnp.roll(b, 1),
        jnp.pad(a, (1, 2)) * jnp.tile(b, 2),
        jnp.stack(jnp.split(jnp.concatenate([a, b]), 2)).T,
        jnp.outer(a, b)[np.array([2, 0]), 1:].ravel(),
        jnp.tril(jnp.diag(a) + b),
        a.at[1].multiply(2.0).at[0].max(b[0]),
        jnp.diff(a * b),
    ],
    "looked_up": looked_up,
    "control": control,
    "nested": nested,
}


def with_derivatives(reducing, f):
    def loss(args):
        values = reducing(f, *args)
        return sum(jnp.arcsinh(a).sum() for a in jax.tree.leaves(values)), values

    return lambda *args: jax.grad(loss, has_aux=True)(args)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.halved
def test_values_and_gradients(family, rng):
    args = rows(rng, (19, 3), (7, 3))
    ours, plain = (with_derivatives(r, FAMILIES[family]) for r in (pair_reduce, dense))
    assert kernels_in(ours, *args).count("pair_formula") == 2
    # Under vmap, the branch that is not taken spoils the gradient of a `cond`.
    if family == "control":
        plain = with_derivatives(pair_by_pair, control)
    assert_trees_close(jax.jit(ours)(*args), in_float64(plain, *args), 1e-5)


def pair_by_pair(f, x, y):
    pairs = lax.map(lambda a: lax.map(lambda b: f(a, b), y), x)
    return jax.tree.map(lambda a: a.sum(1), pairs)


@pytest.mark.parametrize("half", range(2))
@pytest.mark.halved
def test_every_operation_on_every_back_end(half, native, wide_dtype, rng):
    def of(families):
        return lambda a, b: [family(a, b) for family in [*families.values()][half::2]]

    # XLA's own atanh errs by dozens of roundings in float64.
    exact = FAMILIES | {"atanh": inside_one(lambda c: jnp.arcsinh(c / jnp.sqrt((1 - c) * (1 + c))))}
    args = rows(rng, (99, 3), (1, 3), dtype=wide_dtype)
    tolerance = 40 * jnp.finfo(wide_dtype).eps
    expected = expected_of(functools.partial(dense, of(exact)), *args)
    # Code is compiled for one instruction set, but the program around it serves all.
    actual = jit_once(functools.partial(pair_reduce, of(FAMILIES)))(*args)
    assert_trees_close(actual, expected, tolerance)


def test_integers_are_xlas(native, rng):
    args = rows(rng, (50, 3), (9, 3))
    assert_trees_close(pair_reduce(integers, *args), once(lambda: dense(integers, *args)), 0)


def test_special_values_are_xlas(native):
    def f(a, b):
        reals = [jnp.maximum(a, b), jnp.minimum(a, b), jnp.sign(a) * b, a / b, a**b, abs(a) ** -1.5]
        reals += [a**p for p in (0.5, -0.5, 1.5, -1.5)]
        return reals, [a.astype("int32"), jnp.isfinite(a), a != b, jnp.argmax(jnp.stack([a, b]))]

    numbers = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -2, 4, 2**40])
    for b in numbers:
        ours, plain = (reducing(f, numbers, b[None]) for reducing in (pair_reduce, dense))
        for actual, expected in zip(*map(jax.tree.leaves, (ours, plain)), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-6)


NARROW = jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2


def test_conversions_round_as_numpys(native, rng):
    def f(a, _):
        return [a.astype(t).astype("float32") for t in NARROW], (a.astype("float16") + 1) * 1.0

    ties = np.ldexp(1 + 2.0 ** -np.arange(13)[:, None] * [1, 3], rng.integers(-20, 17, (13, 2)))
    edges = [np.nan, np.inf, 0, 464, 465, 61440, 65519, 65520, 3.4e38]
    x = np.float32([*ties.ravel(), *edges, *np.exp(rng.uniform(-20, 12, 99))])
    x = np.concatenate([x, -x])
    with np.errstate(over="ignore"):
        expected = [x.astype(t).astype("float32") for t in NARROW], x.astype("float16") + 1
    actual = jit_once(functools.partial(pair_reduce, f))(x, x[:1])
    for a, e in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_array_equal(a, e)


def test_float32s_bits_in_wide_lanes():
    def f(a, b):
        wide = b.astype("uint32") > 7  # This takes lanes of 64 bits.
        bits = [lax.bitcast_convert_type(a, t) for t in ("int32", "uint32")]
        return wide, bits, [lax.bitcast_convert_type(i ^ 1 << 22, "float32") for i in bits]

    x = np.float32([0.1, -3e38, 2e-38, -7, np.inf, -np.inf, np.nan])
    ours, plain = (jax.tree.leaves(r(f, x, x[:1])) for r in (pair_reduce, dense))
    for actual, expected in zip(ours, plain, strict=True):
        np.testing.assert_array_equal(actual, expected)


def with_parameters(a, b):
    """A primitive's parameter decides each of these, or JAX wraps it in a call of its own."""
    small = (a * 40).astype("int8"), (b * 40).astype("int8")
    return [
        a.at[1].apply(jnp.exp),
        lax.mul(*small, out_dtype="int32"),
        lax.dot(*small, preferred_element_type="int32"),
        lax.reduce_precision(a, 4, 3),
        jnp.interp(a, np.float32([-1, 0, 2]), b),
        jnp.searchsorted(np.float32([-1, 0, 0.5, 2]), a, "right"),
        jnp.diag(jnp.diag(a, 1) + b[0], 1),
        jax.checkpoint(jnp.sin, policy=jax.checkpoint_policies.dots_saveable)(a * b),
        jaxops15.searchsorted(np.int32([-1, 0, 2]), a),
        jaxops15.cdist(a[None], b[None]),
        jaxops15.paired_distances(a, b, metric="cosine"),
    ]


@pytest.mark.halved
def test_parameters_and_wrapped_functions_compile(rng, wide_dtype):
    args = rows(rng, (19, 3), (7, 3), dtype=wide_dtype)
    ours = functools.partial(pair_reduce, with_parameters)
    assert kernels_in(ours, *args) == ["pair_formula"]
    assert_trees_close(ours(*args), jax.jit(functools.partial(dense, with_parameters))(*args))


@pytest.mark.parametrize(
    ("f", "parameter"),
    [
        (lambda a, b: lax.exp(a * b, accuracy=lax.Tolerance(ulps=2)), "accuracy"),
        (lambda a, b: jnp.dot(a, b, precision="F32_F32_F32"), "precision"),
    ],
)
def test_a_parameter_that_a_rule_does_not_know_is_left_to_jax(rng, f, parameter):
    args = rows(rng, (5, 3), (7, 3))
    with pytest.warns(RuntimeWarning, match=f"this value of {parameter}"):
        assert_trees_close(pair_reduce(f, *args), dense(f, *args))


def test_a_rule_declines_a_parameter_that_a_later_jax_adds():
    (equation,) = jax.make_jaxpr(lax.sin)(1.0).eqns
    with pytest.raises(Unsupported, match="sin with this value of degrees"):
        arithmetic.RULES["sin"](None, equation.replace(params={"degrees": True}))


def test_a_custom_vjp_is_obeyed(rng):
    args = rows(rng, (19, 3), (7, 3))
    ours, plain = (with_derivatives(r, lambda a, b: clipped(a - b)) for r in (pair_reduce, dense))
    assert_trees_close(ours(*args), plain(*args))


def test_loops_give_the_bits_of_unrolled_code(monkeypatch, rng):
    def f(a, b):
        return looked_up(a, b), integers(a, b), FAMILIES["activations"](a, b)

    args, written = rows(rng, (19, 3), (7, 3)), []
    for unrolled in True, False:
        monkeypatch.setattr(source, "_MOST_UNROLLED", 10**6 * unrolled)
        monkeypatch.setattr(source._Rolled, "slowness", 0)
        # An idle step makes it another formula.
        g = jax.jit(lambda x, y, u=unrolled: pair_reduce(lambda a, b: (f(a, b), u * a), x, y)[0])
        written.append(g(*args))
    assert_trees_close(*written, 0)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.cases(emulated=1)
@pytest.mark.halved
def test_random_functions(seed, platform):
    Case(seed).check()
