"""Four host devices, under automatic, explicit and manual mesh axes."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import using
from jax import P
from jax.sharding import AxisType
from probes import along, assert_trees_close, loss_of, scalar
from table import DISTANCES, MAIN, MAIN_DISTANCES, OPS, bce, each, named

import jaxops15

KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
each_kind = pytest.mark.parametrize("kind", KINDS)


def make_mesh(*kinds):
    shape, names = ((4,), ("a",)) if len(kinds) == 1 else ((2, 2), ("a", "b"))
    return jax.make_mesh(shape, names, tuple(KINDS[k] for k in kinds), devices=jax.devices("cpu"))


def value_and_gradients(f):
    return lambda *args: (f(*args), jax.grad(scalar(f), range(len(args)))(*args))


def check(function, args, specs, mesh, *, gathers=False, expected=None):
    """Runs `function` on sharded arguments, and compares it with the run on one device."""
    expected = jax.jit(expected or function)(*args)
    with jax.default_device(None), jax.set_mesh(mesh):
        placed = [
            jax.device_put(np.asarray(a), jax.NamedSharding(mesh, spec))
            for a, spec in zip(args, specs, strict=True)
        ]
        compiled = jax.jit(function).lower(*placed).compile()
        actual = compiled(*placed)
    assert_trees_close(jax.device_get(actual), jax.device_get(expected))
    text = compiled.as_text()
    if not gathers:
        assert not re.search("all-gather|all-to-all|collective-permute", text)
    return actual, text


def by_rows(op):
    return [P("a") if letters.startswith("n") else P() for letters in op.dimensions]


@each(OPS + DISTANCES)
@each_kind
@pytest.mark.halved
def test_split_by_rows_nothing_is_gathered(op, kind, rng):
    args = op.arguments(rng)
    (value, _), text = check(
        value_and_gradients(op.function), args, by_rows(op), make_mesh(kind), gathers=op.gathers
    )
    assert f"jaxops15_{op.kernels[0]}_v" in text
    if value.shape[:1] == (8,):
        assert value.sharding.shard_shape(value.shape)[0] == 2


@each(MAIN + MAIN_DISTANCES + named("pdist"))
@each_kind
@pytest.mark.parametrize("shared", [False, True], ids=["all batched", "one batched"])
@pytest.mark.halved
def test_split_by_batch_nothing_is_gathered(op, kind, shared, rng):
    batched = [i == 0 or not shared for i in op.argnums]
    pairs = zip(batched, op.arguments(rng, batch=(4,)), op.arguments(rng), strict=True)
    args = [many if is_batched else one for is_batched, many, one in pairs]
    mapped = jax.vmap(op.function, tuple(0 if b else None for b in batched))
    specs = [P("a") if b else P() for b in batched]
    check(value_and_gradients(mapped), args, specs, make_mesh(kind))


@each(named(bce.__name__, "cdist"))
@pytest.mark.parametrize("kinds", list(itertools.product(KINDS, repeat=2)), ids="-".join)
@pytest.mark.halved
def test_split_by_batch_and_by_rows_on_two_axes(op, kinds, rng):
    specs = [P("a", "b") if spec else P("a") for spec in by_rows(op)]
    args = op.arguments(rng, batch=(2,))
    check(value_and_gradients(jax.vmap(op.function)), args, specs, make_mesh(*kinds))


@each(MAIN + MAIN_DISTANCES)
@each_kind
@pytest.mark.halved
def test_forward_mode_and_second_derivatives_gather_nothing(op, kind, rng):
    def derivatives(*args):
        return along(jax.grad(loss_of(op.function)))(args)

    check(derivatives, op.arguments(rng), by_rows(op), make_mesh(kind))


@each(MAIN + MAIN_DISTANCES)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("kinds", [("auto",), ("explicit",), ("explicit", "auto")], ids="-".join)
@pytest.mark.halved
def test_shard_map(op, kinds, check_vma, rng):
    mesh, specs = make_mesh(*kinds), by_rows(op)

    def local(*args):
        result = op.function(*args)
        return result if result.ndim else jax.lax.pmean(result, "a")

    out = P() if op.name == bce.__name__ else P("a")
    mapped = jax.shard_map(
        local,
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=out,
        axis_names={"a"},
        check_vma=check_vma,
    )
    expected = value_and_gradients(op.function)
    check(value_and_gradients(mapped), op.arguments(rng), specs, mesh, expected=expected)


SPECS = [P(), P("a"), P(None, "a"), P("a", "b"), P("b", "a"), P(("a", "b")), P(None, ("b", "a"))]


@each_kind
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.halved
def test_every_other_sharding_gives_right_values(kind, seed):
    rng = np.random.default_rng(seed)
    args = list(rng.uniform(0.1, 0.9, (3, 8, 8)).astype("float32"))
    specs = [SPECS[i] for i in rng.permutation(len(SPECS))[:3]]

    def everything(x, y, z):
        functions = [
            lambda x, y, z: jaxops15.cdist(x, y),
            lambda x, y, z: jaxops15.cdist(z, z, np.inf),
            lambda x, y, z: jaxops15.addcmul(x, y.mean(0), z, value=y.sum()),
            lambda x, y, z: bce(x, y, z.mean(1, keepdims=True), axis=seed % 2, where=z > 0.2),
        ]
        return [value_and_gradients(f)(x, y, z) for f in functions]

    check(everything, args, specs, make_mesh(kind, kind), gathers=True)


def test_rows_that_the_devices_do_not_divide(rng):
    def uneven(x, y):
        rows = jax.lax.with_sharding_constraint(x[:6], P("a"))
        return jaxops15.cdist(rows, y).sum(0) + bce(rows[:5], 1, y[0])

    def plain(x, y):
        return jaxops15.cdist(x[:6], y).sum(0) + bce(x[:5], 1, y[0])

    args, expected = named("cdist")[0].arguments(rng), value_and_gradients(plain)
    mesh = make_mesh("auto")
    check(value_and_gradients(uneven), args, [P("a"), P()], mesh, gathers=True, expected=expected)


@each_kind
@pytest.mark.parametrize("spec", [P("a"), P(None, "a"), P("b", "a")], ids=str)
@pytest.mark.halved
def test_one_array_on_both_sides_keeps_its_positions(kind, spec, rng):
    def everything(x):
        return (
            jaxops15.knn(x, x, 7, exclude_self=True, where=x.sum(1) > 0, metric="cosine"),
            jax.grad(lambda x: jaxops15.knn(x, x, 2, exclude_self=True)[0].sum())(x),
            jax.value_and_grad(lambda x: jaxops15.kernel_matmul(x, x, x, metric="cosine").sum())(x),
            jaxops15.squareform(jaxops15.pdist(x > 0, metric="jaccard")),
            jaxops15.cdist(x, x, metric="mahalanobis"),
            jaxops15.pdist(x, metric="seuclidean"),
        )

    def finite(x):
        return jax.tree.map(lambda a: jnp.minimum(a, 99), everything(x))

    check(
        finite, [np.float32(rng.normal(size=(8, 4)))], [spec], make_mesh(kind, kind), gathers=True
    )


@each_kind
def test_a_split_sum_is_rounded_to_a_half_type_only_once(kind):
    x = jnp.array([2048, 1, 1, 1, 1, 1, 0, 1], "float16") * 16

    def total(x):
        return jax.grad(lambda v: jaxops15.addcmul(0, x, 1, value=v).sum())(jnp.float16(1))

    actual, _ = check(total, [x], [P("a")], make_mesh(kind))
    assert actual == 2054 * 16


@each(named(bce.__name__, "cdist"))
@each_kind
@pytest.mark.parametrize("lowering", ["cuda-emulated", "reference"])
@pytest.mark.every_lowering
def test_other_platforms_shard_alike(op, kind, lowering, rng):
    with using(lowering):
        check(value_and_gradients(op.function), op.arguments(rng), by_rows(op), make_mesh(kind))


def test_eager_calls_on_sharded_arrays(rng):
    x, y = named("cdist")[0].arguments(rng)
    expected = jaxops15.cdist(x, y)
    for kind in KINDS:  # Without jax.set_mesh.
        sharded = jax.device_put(x, jax.NamedSharding(make_mesh(kind), P("a")))
        np.testing.assert_array_equal(jaxops15.cdist(sharded, np.asarray(y)), expected)
        np.testing.assert_allclose(bce(sharded, 1), bce(x, 1), 1e-6)


def test_an_array_of_partial_sums_is_refused():
    def explicit(x):
        return jaxops15.reciprocal(jnp.einsum("i,i", x, x, out_sharding=P(unreduced={"a"})))

    @jax.shard_map(in_specs=P("a"), out_specs=P())
    def manual(x):
        return jax.lax.psum(jaxops15.reciprocal(jax.lax.pcast(x, "a", to="unreduced")), "a")

    with jax.set_mesh(make_mesh("explicit")):
        x = jax.device_put(np.ones(8, "float32"), P("a"))
        for function in (explicit, manual):
            with pytest.raises(ValueError, match=r"reciprocal: x .* unreduced.*jax\.reshard"):
                jax.jit(function)(x)
