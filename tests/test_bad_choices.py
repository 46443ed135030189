"""Segments, radii and exclusions that cannot be used: an error, or if they are traced, a mark."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from space import assert_equal

import jaxops15
from jaxops15 import build_tree, knn, radius_neighbors, radius_pairs, radius_reduce

X = np.float32([[0, 0], [0, 1], [1, 0], [1, 1]])
IDS, BOXES = np.array([0, 0, 1, 1]), np.float32([3 * np.eye(2)] * 2)


def square(r, *_):
    return r @ r


WITHIN = {
    "radius_neighbors": lambda x, radius, **o: radius_neighbors(x, x, radius, 2, **o).counts,
    "radius_pairs": lambda x, radius, **o: radius_pairs(x, radius, 0, **o).count,
    "radius_reduce": lambda x, radius, **o: radius_reduce(square, x, x, radius, **o),
}
ALL = WITHIN | {
    "knn": lambda x, _, **o: knn(x, x, 1, **o).distances[:, 0],
    "pair_reduce": lambda x, _, **o: jaxops15.pair_reduce(jnp.vdot, x, x, **o),
    "kernel_logsumexp": lambda x, _, **o: jaxops15.kernel_logsumexp(x, x, metric="dot", **o),
    "kernel_matmul": lambda x, _, **o: jaxops15.kernel_matmul(x, x, x[:, 0], metric="dot", **o),
}


@pytest.mark.parametrize("name", ALL)
def test_bad_segments_and_exclusions_are_named(name):
    for options, error, message in [
        ({"segment_ids": IDS / 1}, TypeError, "segment_ids must hold integers, not float64"),
        ({"segment_ids": IDS > 0}, TypeError, "segment_ids must hold integers, not bool"),
        ({"segment_ids": 0}, ValueError, "segment_ids must be an array with rows"),
        ({"segment_ids": IDS[:3]}, ValueError, r"segment_ids must have shape \(.*4,?\)"),
        ({"exclude": IDS}, ValueError, r"exclude must have shape \(.*4, k\)"),
        ({"exclude": X}, TypeError, "exclude must hold integers"),
        ({"exclude": IDS[:, None] + 4}, ValueError, "exclude holds 5, which is no index"),
        ({"exclude": IDS[:, None] - 2}, ValueError, "exclude holds -2"),
    ]:
        with pytest.raises(error, match=f"{name}: .*{message}"):
            ALL[name](X, 1.0, **options)
    with jax.enable_x64(), pytest.raises(ValueError, match=r"must be below 2\^31 - 1"):
        ALL[name](X, 1.0, segment_ids=IDS << 32)


@pytest.mark.parametrize("name", WITHIN)
def test_bad_radii_and_boxes_are_named(name):
    flat = BOXES * np.float32([1, 0])[:, None, None]
    for radius, options, message in [
        (np.ones(3), {}, r"radius must have shape \(.*4,?\)"),
        (1.0, {"point_radius": np.ones(5)}, r"point_radius must have shape \(.*4,?\)"),
        (1.0 - 3 * IDS, {}, "radius must not be negative or NaN, but one is -2"),
        (1.0, {"point_radius": np.full(4, np.nan)}, "point_radius must not be negative or NaN"),
        (1.0, {"box": BOXES}, "or segment_ids with a box of shape"),
        (1.0, {"box": 3.0, "periodic": np.eye(2)}, "or with segment_ids 2 for each segment"),
        (1.0, {"box": BOXES, "segment_ids": IDS + 1}, "holds 2, but there are only 2 boxes"),
        (1.0, {"box": flat, "segment_ids": IDS}, "box 1 is singular"),
        (1.0, {"box": BOXES, "periodic": np.ones((3, 2)), "segment_ids": IDS}, "same segments"),
        (1e4, {"box": BOXES, "segment_ids": IDS}, "in box 0, radius=10000.0 spans more than"),
    ]:
        with pytest.raises(ValueError, match=f"{name}: .*{message}"):
            WITHIN[name](X, radius, **options)
    with pytest.raises(ValueError, match="trees and boxes are for 1 to 8 dimensions"):
        WITHIN[name](np.tile(X, 5), 1.0, box=3.0)


def test_one_set_of_points_takes_one_array_of_ids():
    for call in (build_tree, lambda x, **o: radius_pairs(x, 1.0, **o)):
        with pytest.raises(TypeError, match="segment_ids must be one array"):
            call(X, segment_ids=(IDS, IDS.copy()))


def is_marked(a):
    return np.isnan(a) if a.dtype.kind == "f" else np.asarray(a) == -1


@pytest.mark.parametrize("name", ALL)
@pytest.mark.halved
def test_a_traced_exclusion_that_is_no_index_spoils_its_query(name):
    found = jax.jit(lambda exclude: ALL[name](X, 1.0, exclude=exclude))(
        np.array([[4], [5], [-1], [-2]])
    )
    assert_equal(is_marked(found), name == "radius_pairs" or [False, True, False, True])


@pytest.mark.parametrize("name", WITHIN)
@pytest.mark.parametrize("copies", [1, 5])
@pytest.mark.halved
def test_a_traced_radius_that_is_bad_spoils_all_that_it_could_reach(name, copies):
    """That of padding does not count."""

    @jax.jit
    def marks(radii, point_radii):
        options = {"point_radius": point_radii, "segment_ids": np.array([0, 0, 0, -1])}
        return WITHIN[name](np.tile(X, copies), radii, **options)

    good, bad = np.float32([1, 1, 1, np.nan]), np.float32([1, -1, 1, 1])
    assert not is_marked(marks(good, good)).any()
    assert_equal(is_marked(marks(bad, good)), name == "radius_pairs" or [False, True, False, False])
    assert_equal(is_marked(marks(good, bad)), name == "radius_pairs" or [True, True, True, False])
