"""A distance that was returned, used as a radius, finds that neighbour."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from space import assert_equal

from jaxops15 import cdist, knn, radius_neighbors, radius_pairs, radius_reduce
from jaxops15._pairs import catalog, radii


def signed(a, b):
    return (a - b).sum()


def assert_each_is_found(x, **options):
    """With the distances as radii, exactly those points are found whose distance is no greater."""

    @jax.jit
    def search(radii):
        found = jax.vmap(lambda r: radius_neighbors(x[:1], x, r, 3, **options))(radii)
        return found.counts[:, 0], found.indices[:, 0]

    (distances,), (indices,) = jax.device_get(knn(x[:1], x, len(x), **options))
    if "box" in options:  # A longer radius would take in second images.
        distances = distances[distances < 0.45 * options["box"]]
    counts = (distances <= distances[:, None]).sum(1)
    listed = np.where(np.arange(3) < counts[:, None], indices[:3], len(x))
    assert_equal(search(distances), (counts, listed))
    if "box" not in options:
        assert_equal(np.sort(np.asarray(cdist(x[:1], x, **options))[0]), distances)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float16", {"box": 0.75}),
        ("bfloat16", {"metric": "dot"}),
        ("bfloat16", {"metric": "cityblock"}),
        ("float32", {"dtype": "float16"}),
        ("float32", {"box": 0.75}),
        ("float32", {"metric": signed, "dtype": "bfloat16"}),
        ("float16", {"metric": signed}),
        ("float64", {"box": 0.75}),
        ("float64", {"dtype": "float32"}),
        ("float64", {"dtype": "bfloat16", "p": 3}),
    ],
    ids=lambda a: a if isinstance(a, str) else "-".join(a),
)
@pytest.mark.cases(emulated=1, reference=0)
def test_in_every_dtype(platform, rng, dtype, options):
    with jax.enable_x64(dtype == "float64"):
        assert_each_is_found(rng.uniform(-1, 1, (40, 3)).astype(jnp.dtype(dtype)), **options)


@pytest.mark.parametrize("d", [3, 8])
def test_from_cdist_of_a_single_pair(rng, d):
    x, y = np.float32(rng.uniform(size=(2, 50, 1, d)))
    assert_equal(cdist(x, y), knn(x, y, 1, method="tree").distances)


@pytest.mark.parametrize("metric", catalog.NAMES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_with_every_metric(rng, metric, dtype):
    x = np.maximum(rng.uniform(-0.3, 1, (40, 12)), 0).astype(jnp.dtype(dtype))
    options = {"seuclidean": {"V": x[0] + 1}, "mahalanobis": {"VI": np.diag(x[0] + 1)}}
    options = {name: a.astype(x.dtype) for name, a in options.get(metric, {}).items()}
    assert_each_is_found(x, metric=metric, **options, **{"p": 3} if metric == "minkowski" else {})


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_pairs_and_reductions_go_by_the_points_dtype_or_the_radiuss(rng, dtype):
    x = rng.uniform(size=(20, 3)).astype(dtype)
    every = np.asarray(cdist(x, x, dtype="float16"))

    def counts(radius):
        return radius_pairs(x, radius, 0).count, radius_reduce(lambda *_: 1, x, x, radius)

    near = every <= every[0, :, None, None]
    found = jax.jit(jax.vmap(counts))(
        every[0].astype("float16" if dtype == "float32" else "float32")
    )
    assert_equal(found, (near.sum((1, 2)) - 20, near.sum(2)))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.arithmetic
def test_counts_have_the_bits_of_lists_where_cdist_would_take_products(rng, metric):
    x = rng.normal(size=(1024, 128)).astype("float32")
    for i, radius in enumerate(np.asarray(knn(x, x, 5, metric=metric).distances)[:8, -1]):
        assert radius_neighbors(x, x, radius, 0, metric=metric).counts[i] == 5


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.filterwarnings("ignore:overflow encountered in cast", "ignore:invalid value")
def test_every_radius_of_a_half_type_takes_in_just_what_rounds_to_it(dtype):
    given = np.arange(2**16, dtype="uint16").view(dtype).astype("float32")
    given = given[
        (abs(given) > 1e-37) & (given < np.inf) & ((given > -np.inf) | (dtype == jnp.float16))
    ]
    widest = np.asarray(jax.jit(lambda r: radii.widened(r, np.dtype(dtype), given.dtype))(given))
    assert_equal(widest.astype(dtype).astype("float32"), given)
    assert (np.nextafter(widest, np.inf).astype(dtype).astype("float32") > given).all()


def test_a_radius_that_a_half_type_cannot_hold_loses_nothing():
    x = jnp.array([[0.0, 0.0], [1.0, 0.109375]], "bfloat16")  # 1.00596, which rounds to 1.0078.
    assert [radius_neighbors(x, x, r, 0).counts[0] for r in (1.005, 1.006)] == [1, 2]
