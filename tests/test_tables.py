"""Tables in users' formulas: looked up in constant time, with a scatter-add for their gradient."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from pairwise import dense, in_float64, rows
from plugins.sharing import expected_of
from probes import against, assert_trees_close, kernels_in
from space import edges, on_a_grid, over_edges

from jaxops15 import pair_reduce, radius_reduce
from jaxops15._jit import source
from jaxops15._jit.nvrtc import Nvrtc
from jaxops15._pairs.formulas import passes


def index(a, size):
    """Some are out of range, at both ends."""
    return (a * size / 2).astype("int32")


def whole_numbers(size):
    return np.arange(size * size).reshape(size, size) % 7


# Each takes a square table and two rows.
WAYS = {
    "two indices": lambda t, a, b: t[index(a[0], len(t)), index(b[0], len(t))] * a[1],
    "one after the other": lambda t, a, b: t[index(a[0], len(t))][index(b[0], len(t))] * b[1],
    "flat, and twice": lambda t, a, b: t.ravel()[k := index(a @ b, t.size)] * t.ravel()[k + 1],
    "a few columns": lambda t, a, b: t[index(a[0] * b[0], len(t)), 1:4] * b,
    "transposed": lambda t, a, b: jax.jit(lambda t, i: t.T[::-2][i, 3])(t, index(a @ b, len(t))),
    "filled": lambda t, a, b: jnp.take(t[0], index(a * b, len(t)), fill_value=2.0) * a,
    "clipped": lambda t, a, b: t.at[index(a, len(t)), index(b, len(t))].get(mode="clip"),
    "a window": lambda t, a, b: (
        lax.dynamic_slice(t, index(a * b, len(t))[:2], (2, 2)).sum(0) * b[:2]
    ),
    "interp": lambda t, a, b: jnp.interp(a @ b, jnp.linspace(-3, 3, t.size), t.ravel() / 99),
    "a branch": lambda t, a, b: lax.cond(
        a[0] < b[0], lambda k: t[k, 0], lambda k: t[1, k] ** 2, index(a @ b, len(t))
    ),
    "integers": lambda t, a, b: (
        t[0, 0] * jnp.asarray(whole_numbers(len(t)))[index(a[0], len(t)), index(b[0], len(t))]
    ),
    "truths": lambda t, a, b: jnp.where(
        (t > 0)[index(a[0], len(t)), index(b[0], len(t))], a[1], b[1]
    ),
}


def summary(reducing, way):
    def loss(args):
        table, x, y = args
        return jnp.sin(reducing(functools.partial(way, table), x, y) / 4).sum()

    return lambda *args: (jax.value_and_grad(loss)(args), jax.grad(against(loss))(args))


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.cases(emulated=3, reference=1)
@pytest.mark.halved
def test_every_way_to_index_to_second_order(platform, rng, name):
    args = rows(rng, (30, 30), (19, 3), (23, 3))
    expected = expected_of(summary(dense, WAYS[name]), *args)
    assert_trees_close(jax.jit(summary(pair_reduce, WAYS[name]))(*args), expected, 1e-4)


def programs_of(monkeypatch, function, *args):
    """The steps of all the passes of a function."""
    found, plan = [], passes.plan

    def noting(*options):
        found.extend(own := plan(*options))
        return own

    monkeypatch.setattr(passes, "plan", noting)
    assert {"pair_formula"} <= {*kernels_in(function, *args)} <= {"pair_formula", "sum"}
    return [own.code.translation.program for own in found]


@pytest.mark.parametrize("name", sorted(WAYS.keys() - {"transposed"}))
@pytest.mark.halved
def test_the_code_does_not_grow_with_the_table(monkeypatch, rng, name):
    def loss(table, x):
        return (pair_reduce(functools.partial(WAYS[name], table), x, x) ** 2).sum()

    programs = programs_of(monkeypatch, jax.grad(loss, (0, 1)), *rows(rng, (400, 400), (5, 3)))
    assert max(len(program.steps) for program in programs) < (900 if name == "interp" else 200)


@pytest.mark.every_lowering
def test_a_table_within_a_radius_with_padding(backend, wide_dtype, rng):
    x, table = on_a_grid(rng, 37, 3).astype(wide_dtype), *rows(rng, 100, dtype=wide_dtype)
    found, _ = edges(x, x, 0.5, 1.0, exclude_self=True, reach=1)
    charges = np.where(np.arange(37) < 33, 1, np.nan).astype(wide_dtype)

    def loss(reducing, charges, table, x):
        def f(r, a, _):
            place = (r @ r) * 256 + 0.5
            knot = place.astype("int32")
            return a * (table[knot] + (place - knot) * table[knot + 1] ** 2)

        return jnp.sin(reducing(f, x, charges)[:33]).sum()

    def ours(f, x, charges):
        return radius_reduce(f, x, x, 0.5, charges, exclude_self=True, box=1.0)

    def plain(f, x, charges):
        return over_edges(f, found, x, x, np.eye(3, dtype=wide_dtype), charges)

    expected = expected_of(
        jax.grad(functools.partial(loss, plain), (1, 2)), np.ones_like(charges), table, x
    )
    actual = jax.jit(jax.grad(functools.partial(loss, ours), (1, 2)))(charges, table, x)
    assert_trees_close(actual, expected, 300 * jnp.finfo(wide_dtype).eps)


@pytest.mark.parametrize("axes", [(None, 0), (0, None), (0, 0)])
@pytest.mark.cases(emulated=1, reference=0)
@pytest.mark.halved
def test_batches_share_a_table_or_have_their_own(platform, rng, axes):
    args = [
        a if axis == 0 else a[0]
        for a, axis in zip(rows(rng, (4, 9, 9), (4, 21, 3)), axes, strict=True)
    ]

    def gradients(reducing, *args):
        def loss(table, x):
            return jnp.sin(reducing(functools.partial(WAYS["two indices"], table), x, x)).sum()

        outside = jax.grad(lambda *a: jax.vmap(loss, axes)(*a).sum(), (0, 1))
        return outside(*args), jax.vmap(jax.grad(loss), axes)(*args)

    expected = in_float64(functools.partial(gradients, dense), *args)
    assert_trees_close(jax.jit(functools.partial(gradients, pair_reduce))(*args), expected)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_devices_add_up_a_tables_gradient(rng, kind):
    table, x, y = rows(rng, (9, 9), (12, 3), (8, 3))

    def loss(table, x):
        return jnp.sin(pair_reduce(functools.partial(WAYS["two indices"], table), x, y)).sum()

    expected = jax.grad(loss, (0, 1))(table, x)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (getattr(jax.sharding.AxisType, kind),))):
        assert_trees_close(
            jax.jit(jax.grad(loss, (0, 1)))(table, jax.device_put(x, jax.P("a"))), expected
        )


def test_many_terms_at_one_place_lose_no_digits(native_platform):
    n = 60 if native_platform == "cuda-emulated" else 2000
    places, tenth = np.arange(n, dtype="int32") % 2, np.float32(0.1)
    found = jax.grad(lambda t: pair_reduce(lambda i, j: tenth * t[i + j], places, places).sum())(
        jnp.ones(999)
    )
    np.testing.assert_allclose(
        found[:4], np.array([1, 2, 1, 0]) * n * n / 4 * np.float64(tenth), 3e-7
    )


def test_no_rows_give_a_gradient_of_zeros():
    found = jax.grad(lambda t: pair_reduce(lambda i, j: t[i + j], np.arange(0), np.arange(3)).sum())
    assert not found(jnp.ones(99)).any()


@pytest.mark.arithmetic
@pytest.mark.parametrize("reduce", ["sum", "logsumexp"])
def test_no_gpu_thread_has_a_large_frame(monkeypatch, reduce):
    """The widest function that is still compiled, as ptxas reports on it."""
    pytest.importorskip("cuda.bindings")
    found, plan = [], passes.plan

    def noting(*options):
        (own,) = plan(*options)
        found.append(own.code.translation.program)
        return [own]

    monkeypatch.setattr(passes, "plan", noting)
    for width in range(40, 200, 8):
        f = functools.partial(pair_reduce, lambda a, b: (a - b) * (a * b).max(), reduce=reduce)
        rows_type = jax.ShapeDtypeStruct((9, width), "float32")
        text = jax.jit(f).trace(rows_type, rows_type).lower(lowering_platforms=("cuda",)).as_text()
        if "pair_formula" not in text:
            break
    else:
        pytest.fail("no function was left to XLA")
    cubin = Nvrtc(90).compile(source.write(found[-2], "cuda")[0])
    # In the section .nv.info, each function has an attribute 0x11 of 8 bytes: itself and its frame.
    frames = [
        int.from_bytes(size, "little")
        for size in re.findall(rb"(?s)\x04\x11\x08\x00.{4}(.{4})", cubin)
    ]
    assert frames
    assert max(frames) <= source.MOST_FRAME_BYTES
