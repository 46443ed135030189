"""radius_reduce, and all the spatial functions inside other programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pairwise import in_float64, rows
from plugins.sharing import expected_of, once
from probes import against, along, assert_trees_close, kernels_in
from space import SKEWED, assert_equal, edges, on_a_grid, over_edges

import jaxops15
from jaxops15 import build_tree, knn, radius_neighbors, radius_pairs, radius_reduce

BOX = SKEWED.astype("float32")


def bump(r, a, b):
    return a * b * jnp.exp(-(r @ r)) + r[0] / 8


def test_the_kernel_runs_and_makes_no_list(platform):
    x = jnp.ones((9, 3))

    def energy(x):
        return radius_reduce(lambda r, *_: r @ r, x, x, 1.0, box=3.0).sum()

    ran = kernels_in(jax.grad(energy), x)
    assert ran.count("pair_formula") == (platform != "reference")  # One walk serves both sides.
    assert {*ran} <= {"pair_formula", "columns", "tree", "sum"}

    def padded(x, mask):
        return radius_reduce(lambda r, *_: r @ r, x, x, 1.0, where=mask, query_where=mask).sum()

    assert kernels_in(jax.grad(padded), x, x[:, 0] > 0) == ran


@pytest.mark.parametrize("box", [None, BOX])
@pytest.mark.every_lowering
def test_a_sum_counts_every_image_but_a_points_own(backend, rng, box):
    x, species = on_a_grid(rng, 37, 3, low=-1), rng.integers(0, 2, 37, "int32")
    found, _ = once(lambda: edges(x, x, 1.0, box, exclude_self=True))

    def f(r, a, b):
        return {"count": 1, "field": jnp.array([[1.0, 2.0], [3.0, 5.0]])[a, b["kind"]] * r}

    given = species, {"kind": species}
    expected = once(lambda: over_edges(f, found, x, x, BOX, *given))
    assert_equal(radius_reduce(f, x, x, 1.0, *given, exclude_self=True, box=box), expected)


def test_a_querys_own_image_is_the_unshifted_one_wherever_it_lies(platform, rng):
    points = on_a_grid(rng, 12, 2)
    queries = points + rng.integers(-2, 3, (12, 2)).astype("float32") * np.float32(0.5)
    found, _ = edges(queries, points, 0.75, 1.0, exclude_self=True)
    counts = radius_reduce(lambda *_: 1, queries, points, 0.75, exclude_self=True, box=1.0)
    listed = radius_neighbors(queries, points, 0.75, 0, exclude_self=True, box=1.0).counts
    assert_equal((counts, listed), (np.bincount(found[:, 0], minlength=12),) * 2)


def segment_logsumexp(values, i, n):
    return jnp.log(jax.ops.segment_sum(jnp.exp(values), i, n))


SEGMENTS = {"sum": jax.ops.segment_sum, "logsumexp": segment_logsumexp, "max": jax.ops.segment_max}


@pytest.mark.parametrize("reduce", SEGMENTS)
@pytest.mark.cases(emulated=1)
@pytest.mark.halved
def test_derivatives_for_everything_to_second_order(platform, rng, reduce):
    args = [*rows(rng, (7, 3), (19, 3), 7, 19, ()), BOX]
    where = np.arange(19) != 2
    found, _ = edges(args[0], args[1], 0.9, BOX, reach=9)
    found = found[found[:, 1] != 2]

    def ours(queries, points, x, y, scale, box):
        tree = build_tree(points, box=box, where=where)
        return radius_reduce(lambda *a: scale * bump(*a), queries, tree, 0.9, x, y, reduce)

    def plain(queries, points, x, y, scale, box):
        given = found, queries, points, box, x, y, SEGMENTS[reduce]
        return over_edges(lambda *a: scale * bump(*a), *given)

    def derivatives(f, args):
        def loss(args):
            return jnp.sin(f(*args)).sum()

        second = jax.grad(against(loss))(args) if reduce == "sum" else along(jax.grad(loss))(args)
        return f(*args), jax.grad(loss)(args), second

    expected = in_float64(functools.partial(derivatives, plain), args)
    assert_trees_close(jax.jit(functools.partial(derivatives, ours))(args), expected, 1e-4)


def test_the_least_goes_to_the_lower_index_and_nothing_to_m(platform, rng):
    queries, points = on_a_grid(rng, 30, 2), on_a_grid(rng, 20, 2)
    listed = radius_neighbors(queries, points, 0.125**2, 1, box=1.0, metric="sqeuclidean")
    assert 0 < (listed.counts == 0).sum() < 30
    for reduce, expected in (("min", listed.distances), ("argmin", listed.indices)):
        found = radius_reduce(lambda r, *_: r @ r, queries, points, 0.125, reduce=reduce, box=1.0)
        assert_equal(found, expected[:, 0])


@pytest.mark.every_lowering
def test_float64_and_a_singular_diagonal(platform, rng):
    x = rng.uniform(0, 3, (30, 3))
    found, _ = edges(x, x, 1.2, 3.0, exclude_self=True, reach=1)

    def coulomb(r, *_):
        return 1 / jnp.linalg.norm(r)

    with jax.enable_x64(True):
        ours = jax.grad(lambda x: radius_reduce(coulomb, x, x, 1.2, exclude_self=True, box=3).sum())
        plain = jax.grad(lambda x: over_edges(coulomb, found, x, x, 3 * jnp.eye(3)).sum())
        assert_trees_close(jax.jit(ours)(x), expected_of(plain, x), 1e-13)


@pytest.mark.cases(reference=0)
def test_training_on_forces_with_a_singular_diagonal_and_padding(platform, rng):
    x, charges = rng.uniform(0, 3, (30, 3)).astype("float32"), *rows(rng, 30)
    found, _ = edges(x, x, 1.2, 3.0, exclude_self=True, reach=1)
    padded = np.where(np.arange(30) < 27, charges, np.nan).astype("float32")

    def ours(f, x, box):
        return radius_reduce(f, x, x, 1.2, padded, charges, exclude_self=True, box=box)

    def plain(f, x, box):
        return over_edges(f, found, x, x, box, charges, charges)

    def loss(reducing, x, box, decay):
        def f(r, a, b):
            return a * b * jnp.exp(-decay * (r @ r) - r[0] / 9) / jnp.linalg.norm(r)

        forces, stress = jax.grad(lambda *a: reducing(f, *a)[:27].sum(), (0, 1))(x, box)
        return jnp.sin(forces / 9).sum() + jnp.sin(stress / 9).sum()

    args = x, 3 * np.eye(3, dtype="float32"), np.float32(0.5)
    both = [jax.value_and_grad(functools.partial(loss, f), (0, 1, 2)) for f in (ours, plain)]
    assert_trees_close(jax.jit(both[0])(*args), in_float64(both[1], *args), 2e-4)


@pytest.mark.parametrize("box", [None, 2.0])
@pytest.mark.cases(emulated=1)
@pytest.mark.halved
def test_an_atom_that_is_not_finite_shows_unless_it_is_masked(platform, rng, box):
    @jax.jit
    def run(x, where, query_where, seed):
        def energies(x, charges, scale):
            def f(r, a, b):
                return scale * bump(r, a, b), 1

            masks = {"where": where, "query_where": query_where}
            return radius_reduce(f, x, x, 0.9, charges, charges, box=box, **masks)

        found, pullback, counts = jax.vjp(energies, x, jnp.ones(9), 2.0, has_aux=True)
        tangent, _ = jax.jvp(energies, (x, jnp.ones(9), 2.0), (x, seed, 1.0))[1]
        return found, counts, *pullback(seed), tangent

    sound, everyone, ones = np.arange(9) < 7, np.ones(9, bool), np.ones(9, "float32")
    x = on_a_grid(rng, 9, 3)
    expected = run(x, sound, sound, ones)
    x[7, 1], x[8, 0] = np.nan, np.inf

    found, counts, forces, by_charge, by_scale, tangent = run(x, everyone, everyone, ones)
    assert all(np.isnan(a).all() for a in (found[7:], forces[7:], by_charge[7:], by_scale))
    np.testing.assert_array_equal(np.isnan(tangent), ~sound)
    np.testing.assert_array_equal(counts, np.where(sound, expected[1], -1))
    assert_trees_close((found[:7], forces[:7]), (expected[0][:7], expected[2][:7]), 1e-6)
    assert np.isnan(run(x, everyone, sound, ones)[2][7:]).all()  # As points alone.

    masked = run(x, sound, sound, np.where(sound, ones, np.nan))
    assert_trees_close(masked[:5], expected[:5], 1e-6)
    assert not any(a[7:].any() for a in masked[:4])
    assert_trees_close(run(x, sound, everyone, ones * sound)[2:5], expected[2:5], 1e-6)


def everything(queries, points, radius, box):
    tree = build_tree(points, box=box)

    def energy(queries, points, box):
        terms = radius_reduce(lambda r, *_: jnp.exp(-(r @ r)), queries, points, radius, box=box)
        return terms.sum() + knn(queries, points, 2, box=box).distances.sum()

    lists = knn(queries, tree, 3), radius_neighbors(queries, tree, radius, 4)
    gradients = jax.grad(energy, (0, 1, 2))(queries, points, box)
    return (*lists, radius_pairs(tree, radius, 50, overflow="truncate")), gradients


def assert_alike(actual, expected):
    assert_equal(actual[0], expected[0])
    assert_trees_close(actual[1], expected[1])


def arguments(rng, *batch):
    box = BOX * rng.integers(1, 3, (*batch, 1, 1)).astype("float32")
    radius = on_a_grid(rng, *batch) + np.float32(0.25)
    return on_a_grid(rng, *batch, 12, 3), on_a_grid(rng, *batch, 20, 3), radius, box


@pytest.mark.parametrize("axes", [(0, None, None, None), (None, 0, None, None), (0, 0, 0, 0)])
@pytest.mark.cases(emulated=1, reference=0)
@pytest.mark.halved
def test_vmap(platform, rng, axes):
    args = [a if axis == 0 else a[0] for a, axis in zip(arguments(rng, 2), axes, strict=True)]
    mapped = jax.jit(jax.vmap(everything, axes))(*args)
    for b in range(2):
        own = [a[b] if axis == 0 else a for a, axis in zip(args, axes, strict=True)]
        assert_alike(jax.tree.map(lambda a, b=b: a[b], mapped), jax.jit(everything)(*own))


def test_a_gradient_of_a_batch_that_shares_its_weights(rng):
    clouds, w = on_a_grid(rng, 3, 9, 3), *rows(rng, (3, 2))

    def loss(w, x):
        return radius_reduce(lambda r, *_: jnp.tanh(r @ w), x, x, 0.6, reduce="max").sum()

    batched = jax.grad(lambda w: jax.vmap(loss, (None, 0))(w, clouds).sum())
    assert_trees_close(jax.jit(batched)(w), sum(jax.grad(loss)(w, x) for x in clouds))


def test_batch_dimensions_broadcast_and_a_tree_can_be_mapped_or_carried(rng):
    queries, points = on_a_grid(rng, 3, 1, 5, 2), on_a_grid(rng, 2, 9, 2)
    trees = build_tree(points, box=1.0)

    def search(queries, tree):
        return radius_neighbors(queries, tree, 0.4, 3)

    assert_equal(trees, jax.vmap(functools.partial(build_tree, box=1.0))(points))
    mapped = jax.vmap(jax.vmap(search, (None, 0)), (0, None))(queries[:, 0], trees)
    assert_equal(search(queries, trees), mapped)
    assert_equal(jax.lax.scan(lambda t, q: (t, search(q, t)), trees, queries)[1], mapped)
    assert_equal(radius_pairs(trees, 0.4, 72), jax.vmap(lambda t: radius_pairs(t, 0.4, 72))(trees))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.cases(emulated=1, reference=0)
@pytest.mark.halved
def test_sharded_queries_stay_sharded(platform, rng, kind):
    if platform == "cuda":
        pytest.skip("this needs several devices")
    queries, *rest = arguments(rng)
    expected = jax.jit(everything)(queries, *rest)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (getattr(jax.sharding.AxisType, kind),))):
        found = jax.jit(everything)(jax.device_put(queries, jax.P("a")), *rest)
    assert_alike(found, expected)
    if (platform, kind) == ("reference", "Auto"):  # XLA may gather for a loop over the queries.
        return
    for result in (*found[0][0], *found[0][1], found[1][0]):
        assert result.addressable_shards[0].data.shape[0] == 3


def test_all_atoms_sharded(rng):
    x = on_a_grid(rng, 24, 3)

    def run(x):
        def energy(x):
            return radius_reduce(bump, x, x, 0.6, x[:, 0], x[:, 1], exclude_self=True, box=1).sum()

        return radius_pairs(x, 0.3, 99, box=1), jax.grad(energy)(x)

    expected = run(x)
    with jax.set_mesh(jax.make_mesh((4,), ("a",))):
        assert_alike(jax.jit(run)(jax.device_put(x, jax.P("a"))), expected)
        mapped = jax.shard_map(lambda q: knn(q, x, 2, box=1), out_specs=jax.P("a"))
        assert_equal(jax.jit(mapped)(jax.device_put(x, jax.P("a"))), knn(x, x, 2, box=1))


def test_export_with_symbolic_sizes_and_a_tree_as_an_argument(rng):
    def exported(f, *types):
        checks = {"disabled_checks": jaxops15.export_checks(), "platforms": ["cpu", "cuda", "tpu"]}
        return jax.export.deserialize(jax.export.export(jax.jit(f), **checks)(*types).serialize())

    args = arguments(rng)
    types = jax.export.symbolic_args_specs(args, ["n, _", "m, _", "", "_, _"])
    assert_alike(exported(everything, *types).call(*args), everything(*args))
    tree, search = build_tree(args[1], box=2.0), functools.partial(knn, k=2)
    assert_equal(exported(search, args[0], tree).call(args[0], tree), search(args[0], tree))


def test_memory_is_linear_however_many_pairs_there_are():
    def force_loss(x, w):
        def energy(x):
            return radius_reduce(lambda r, *_: jnp.tanh(r @ w).sum(), x, x, 9.0, box=20.0).sum()

        return (jax.grad(energy)(x) ** 2).sum()

    types = jax.ShapeDtypeStruct((100_000, 3), "float32"), jax.ShapeDtypeStruct((3, 2), "float32")
    compiled = jax.jit(jax.grad(force_loss, 1)).lower(*types).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000 * 400
