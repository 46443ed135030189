"""Sorts, selections and scans under differentiation, vmap, sharding and export."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import using
from jax import P, export, lax
from jax.sharding import AxisType
from probes import assert_trees_close, kernels_in
from rows import KERNELS, assert_same_bits

import jaxops15


def mean_var(a, axis, ddof):
    return a.mean(axis), a.var(axis, ddof=ddof)


def everything(a, axis=1, numpy=jaxops15, lax=jaxops15, mean_var=jaxops15.mean_var):
    """One program for all, since compiling is most of a test's time."""
    floats = [
        numpy.sort(a, axis),
        numpy.sort(a, axis, descending=True),
        *lax.sort_key_val(a, a * a, axis),
        lax.sort_key_val(numpy.argsort(a, axis), a, axis)[1],
        lax.top_k(a, 2, axis=axis)[0],
        numpy.cumsum(a, axis),
        *mean_var(a, axis, ddof=1),
    ]
    return floats, [numpy.argmax(a, axis), numpy.argmin(a, axis), lax.top_k(a, 2, axis=axis)[1]]


plain = functools.partial(everything, numpy=jnp, lax=lax, mean_var=mean_var)


def loss(f):
    """Weighs each position differently, so that it matters where a tie's gradient goes."""

    def weighed(result):
        return jnp.sin(result + jnp.arange(result.shape[-1], dtype=result.dtype)).sum()

    return lambda a: sum(weighed(jnp.moveaxis(result, 1, -1)) for result in f(a)[0])


def with_gradient(f):
    return lambda a: (f(a), jax.grad(loss(f))(a))


def with_ties(rng, *shape):
    return (rng.integers(-4, 5, shape) / 4).astype("float32")


@pytest.mark.parametrize("lowering", ["baseline", "reference"])
def test_derivatives_in_both_modes_and_of_higher_order(lowering, rng):
    a, t = with_ties(rng, 2, 2, 7, 3)

    def derivatives(f):
        forward = lambda a: jax.jvp(loss(f), [a], [t])[1]  # noqa: E731
        tangents = jax.jvp(lambda a: f(a)[0], [a], [t])
        return tangents, jax.jvp(jax.grad(loss(f)), [a], [t]), jax.grad(forward)(a)

    with using(lowering), jax.numpy_dtype_promotion("strict"):
        ours = jax.jit(lambda: derivatives(everything))()
    assert_trees_close(ours, jax.jit(lambda: derivatives(plain))())


def test_the_gradient_of_cumsum_is_native_and_the_reference_is_not(rng):
    a = with_ties(rng, 2, 7, 3)
    assert kernels_in(jax.grad(lambda a: jaxops15.cumsum(a).prod()), a) == ["cumsum"] * 2
    assert set(kernels_in(everything, a)) == set(KERNELS)
    with using("reference"):
        assert kernels_in(everything, a) == []


@pytest.mark.parametrize(("shape", "dtype"), [((0, 3, 2), "float32"), ((2, 3, 2), "bfloat16")])
def test_gradients_of_empty_and_half_precision_arrays(shape, dtype, rng):
    def total(f):
        return lambda a: sum(result.sum() for result in f(a)[0])

    a = with_ties(rng, *shape).astype(jnp.dtype(dtype))
    ours, theirs = (jax.jit(jax.grad(total(f)))(a) for f in (everything, plain))
    assert_trees_close(ours.astype("float32"), theirs.astype("float32"), 2**-6)
    assert ours.dtype == dtype


def test_empty_rows_and_integers_have_empty_derivatives():
    def total(a):
        return (jaxops15.sort(a) + jaxops15.cumsum(a, 1) + jaxops15.top_k(a, 0)[0]).sum()

    assert jax.jit(jax.grad(total))(jnp.zeros((2, 0))).shape == (2, 0)
    tangents = jax.eval_shape(
        jax.grad(lambda a: total(a) * 1.0, allow_int=True), np.ones((2, 1), "i")
    )
    assert tangents.dtype == jax.dtypes.float0


def test_no_nan_appears_on_the_way_to_a_variance_s_gradient():
    with jax.debug_nans(), jax.disable_jit():
        gradient = jax.grad(lambda a: jaxops15.mean_var(a)[1])(jnp.array([1.0, 3.0]))
    np.testing.assert_array_equal(gradient, [-1, 1])


def test_nested_vmap_over_any_dimensions(rng):
    def mapped(f):
        return jax.jit(jax.vmap(jax.vmap(with_gradient(f), 3), 1))

    a = with_ties(rng, 2, 3, 5, 2, 4)
    assert_trees_close(mapped(everything)(a), mapped(plain)(a))


@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
def test_vmap_over_only_keys_or_only_values(axes, rng):
    pair = [with_ties(rng, *((6,) if axis is None else (3, 6))) for axis in axes]
    assert_same_bits(*(jax.vmap(m.sort_key_val, axes)(*pair) for m in (jaxops15, lax)))


def test_control_flow_and_checkpoint(rng):
    def run(sort, cumsum):
        def step(a, _):
            return lax.cond(a[0] < 9, jax.checkpoint(lambda a: cumsum(sort(-a))), jnp.sin, a), None

        return jax.jit(jax.grad(lambda a: lax.scan(step, a, length=2)[0][1]))

    a = with_ties(rng, 6)
    assert_trees_close(run(jaxops15.sort, jaxops15.cumsum)(a), run(jnp.sort, jnp.cumsum)(a))


def on_mesh(kind, function, a, spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))
    with jax.default_device(None), jax.set_mesh(mesh):
        placed = jax.device_put(a, jax.NamedSharding(mesh, spec))
        compiled = jax.jit(function).lower(placed).compile()
        return jax.device_get(compiled(placed)), compiled.as_text()


@functools.cache
def unsharded(shape):
    a = with_ties(np.random.default_rng(0), *shape)
    return a, jax.device_get(jax.jit(with_gradient(plain))(a))


GATHERS = "all-gather|all-to-all|collective-permute"
each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


@each_kind
@pytest.mark.parametrize("spec", [P("a", None, "b"), P("b", "a")], ids=["others", "the axis"])
def test_only_the_axis_itself_is_gathered(kind, spec):
    a, expected = unsharded((4, 6, 4))
    results, text = on_mesh(kind, with_gradient(everything), a, spec)
    assert_trees_close(results, expected)
    assert "jaxops15_sort_v1" in text
    assert bool(re.search(GATHERS, text)) == (spec[1] is not None)


@each_kind
def test_split_dimensions_that_would_merge(kind, rng):
    def merging(a, numpy=jaxops15, mean_var=jaxops15.mean_var):
        moments = [mean_var(a, axes, ddof=0) for axes in [0, (0, 2), None]]
        return numpy.sort(a, 0), numpy.cumsum(a), numpy.argmax(a, keepdims=True), moments

    a = with_ties(rng, 3, 4, 2, 6)
    expected = jax.device_get(jax.jit(lambda a: merging(a, jnp, mean_var))(a))
    assert_trees_close(on_mesh(kind, merging, a, P(None, "a", None, "b"))[0], expected)


@each_kind
def test_sharding_keeps_the_bits_of_ties(kind):
    a = np.resize(np.float32([0, -0.0, np.nan, -np.nan, 1]), (4, 6))
    values = a[::-1].copy()  # Unlike the keys, these are not split.
    expected = jax.device_get(lax.sort_key_val(a, values))
    results, _ = on_mesh(kind, lambda a: jaxops15.sort_key_val(a, values), a, P("a"))
    assert_same_bits(results, expected)


def test_differentiating_does_not_change_how_results_are_split(rng):
    def check(values):
        pair = jnp.zeros(values.shape), values
        plain, differentiated = (
            jaxops15.sort_key_val(*pair),
            jax.jvp(jaxops15.sort_key_val, pair, pair),
        )
        results = jax.tree.leaves([plain, differentiated])
        assert {jax.typeof(a).sharding.spec for a in results} == {P("a", None)}
        return differentiated[1][1]

    a = with_ties(rng, 4, 3)
    assert_same_bits(on_mesh(AxisType.Explicit, check, a, P("a"))[0], a)


def test_inside_shard_map():
    a, expected = unsharded((4, 6, 4))
    local = jax.shard_map(with_gradient(everything), in_specs=P("a"), out_specs=P("a"))
    results, text = on_mesh(AxisType.Explicit, local, a, P("a"))
    assert_trees_close(results, expected)
    assert not re.search(GATHERS, text)


def exported(function, shape, platforms):
    spec = jax.ShapeDtypeStruct(export.symbolic_shape(shape), "float32")
    checks = jaxops15.export_checks()
    return export.export(jax.jit(function), platforms=platforms, disabled_checks=checks)(spec)


def test_one_exported_program_serves_every_size():
    a, expected = unsharded((4, 6, 4))
    program = exported(with_gradient(everything), "b, n + 1, i", ("cpu", "cuda", "tpu"))
    assert all(f"jaxops15_{kernel}_v1" in program.mlir_module() for kernel in KERNELS)
    assert_trees_close(export.deserialize(program.serialize()).call(a), expected)


def test_k_may_be_symbolic(rng):
    program = exported(lambda a: jaxops15.top_k(a, a.shape[0] - 1), "n + 1", ("cpu",))
    a = with_ties(rng, 6)
    assert_same_bits(program.call(a), tuple(lax.top_k(a, 5)))


def test_a_gpu_gets_xla_s_own_operations_on_unconverted_elements():
    def orderings(a):
        return jaxops15.sort(a), jaxops15.top_k(a, 2), jaxops15.argmax(a), jaxops15.argsort(a)

    text = jax.jit(orderings).trace(np.ones(9, "float16")).lower(lowering_platforms=("cuda",))
    assert not re.search("custom_call @jaxops15|f32", text.as_text())
    assert all(op in text.as_text() for op in ("stablehlo.sort", "top_k", "stablehlo.reduce"))
