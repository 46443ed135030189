"""radius_pairs with too little room."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.dispatch import runtime_tokens
from space import assert_equal
from test_export import as_cpu_program

import jaxops15
from jaxops15 import radius_pairs

# Within a radius of 1, points in a row make 14 pairs, and at half the spacing 26.
ROW = np.arange(8, dtype="float32")[:, None]
BATCH = np.stack([ROW, ROW, ROW / 2, ROW])
ROOM = 14
TOO_MANY = "max_pairs is 14, but there are 26 pairs. Pass max_pairs=26 or more, or overflow="


def pairs(x):
    return radius_pairs(x, 1.0, ROOM)


def assert_overflows(function, *args):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=TOO_MANY):
        jax.block_until_ready(function(*args))
    runtime_tokens.clear()  # Or JAX would raise a callback's error again at exit.


def test_outside_jit_it_is_a_value_error_and_the_capacity_may_be_left_out():
    with pytest.raises(ValueError, match=TOO_MANY):
        pairs(ROW / 2)
    assert_equal(radius_pairs(ROW, 1.0), pairs(ROW))
    assert radius_pairs(ROW, 0.5).i.shape == (0,)
    found = radius_pairs(BATCH, 1.0)
    assert (found.i.shape, found.count.tolist()) == ((4, 26), [14, 14, 26, 14])


@pytest.mark.cases(emulated=2, reference=2)
def test_under_jit_it_is_an_error_when_the_program_runs(platform, wide_dtype):
    compiled, x = jax.jit(pairs), ROW.astype(wide_dtype)
    assert_overflows(compiled, x / 2)
    assert_equal(compiled(x).count, ROOM)


def length(x):
    i, j, _, _ = pairs(x)
    return abs(x[i] - x[j]).sum()


USES = {
    "i": (lambda x: pairs(x[2]).i, np.repeat(np.arange(8), 2)[1:-1]),
    "count": (lambda x: pairs(x[2]).count, ROOM),
    "batch": (lambda x: pairs(x).count, ROOM),
    "vmap": (jax.vmap(lambda x: pairs(x).j.sum()), 49),
    "scan": (lambda x: jax.lax.map(lambda x: pairs(x).j.sum(), x), 49),
    "grad": (lambda x: jax.grad(length)(x[2])[:, 0], [-2, 0, 0, 0, 0, 0, 0, 2]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.cases(emulated=1, reference=1)
@pytest.mark.halved
def test_any_use_of_the_results_keeps_the_check(platform, use):
    function, expected = USES[use]
    assert_overflows(compiled := jax.jit(function), BATCH)
    np.testing.assert_array_equal(compiled(np.stack([ROW] * 4)), expected)


def test_counting_and_truncating_check_nothing():
    def unchecked(x):
        return radius_pairs(x, 1.0, 0).count, radius_pairs(x, 1.0, 2, overflow="truncate")

    assert "capacity" not in str(jax.make_jaxpr(unchecked)(ROW))
    assert_equal(jax.jit(unchecked)(ROW), (14, [0, 1], [1, 0], 0, 14))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.cases(emulated=0, reference=0)
@pytest.mark.halved
def test_devices_that_share_a_batch_fail_together(native_platform, kind):
    if native_platform == "cuda":
        pytest.skip("this needs several devices")
    total = jax.jit(lambda x: jax.vmap(pairs)(x).j.sum())
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (getattr(jax.sharding.AxisType, kind),))):
        assert_overflows(total, jax.device_put(BATCH, jax.P("a")))
        assert total(jax.device_put(np.stack([ROW] * 4), jax.P("a"))) == 4 * 49


@pytest.mark.cases(emulated=0, reference=1)
def test_each_device_checks_its_own_under_shard_map(platform):
    if platform == "cuda":
        pytest.skip("this needs several devices")
    counts = jax.jit(jax.shard_map(lambda x: pairs(x).count, out_specs=jax.P("a")))
    with jax.set_mesh(jax.make_mesh((4,), ("a",))):
        assert_overflows(counts, jax.device_put(BATCH, jax.P("a")))
        assert_equal(counts(jax.device_put(np.stack([ROW] * 4), jax.P("a"))), ROOM)


def test_an_exported_program_raises_or_else_lists_nothing():
    options = {"disabled_checks": jaxops15.export_checks(), "platforms": ["cpu", "cuda", "tpu"]}
    program = jax.export.export(jax.jit(pairs), **options)(jnp.asarray(ROW))
    program = jax.export.deserialize(program.serialize())
    assert_overflows(program.call, ROW / 2)
    elsewhere = jax.jit(as_cpu_program(program, "tpu").call)
    assert_equal(elsewhere(ROW), pairs(ROW))
    assert_equal(elsewhere(ROW / 2), (8, 8, 0, -1))
