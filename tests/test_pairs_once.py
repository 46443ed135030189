"""On a CPU, a set meets itself once for each unordered pair, and both sides' sums take one pass."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from pairwise import dense, in_float64, rows
from probes import assert_trees_close
from processes import run_code

from jaxops15 import build_tree, pair_reduce, radius_reduce
from jaxops15._pairs.formulas import passes


def lopsided(a, b):
    return a[0] * jnp.exp(-((a - b) ** 2).sum()) + b[1]


def within(f, x, y):
    return radius_reduce(lambda r, a, b: f(a, b) + r[0], x, y, 99, x, y)


def densely_within(f, x, y):
    return dense(lambda a, b: f(a, b) + b[0] - a[0], x, y)


WAYS = {"all pairs": (pair_reduce, dense), "radius": (within, densely_within)}
each_way = pytest.mark.parametrize("way", WAYS)


@pytest.fixture
def programs(monkeypatch):
    """Those of the passes that are lowered."""
    found, plan = [], passes.plan

    def noting(*options):
        planned = plan(*options)
        found.extend(own.code.translation.program for own in planned)
        return planned

    monkeypatch.setattr(passes, "plan", noting)
    return found


def loss(reducing, *sides):
    return jnp.sin(reducing(lopsided, sides[0], sides[-1]) / 64).sum()


@each_way
@pytest.mark.parametrize("sizes", [[700], [300, 450]], ids=["same", "different"])
@pytest.mark.halved
def test_a_function_that_is_not_symmetric(rng, programs, way, sizes):
    sides = rows(rng, *((n, 3) for n in sizes))
    ours, plain = (
        jax.jit(jax.value_and_grad(lambda sides, r=r: loss(r, *sides))) for r in WAYS[way]
    )
    assert_trees_close(ours(sides), in_float64(plain, sides))
    value, gradient = programs
    assert value.mutual == gradient.mutual == (len(sizes) == 1)
    assert gradient.for_own == gradient.for_other or way == "radius"
    assert any(gradient.for_other)


@each_way
def test_the_two_ways_of_a_pair_share_their_steps(programs, way):
    def energy(x):
        if way == "radius":
            return radius_reduce(lambda r, *_: jnp.exp(-jnp.sqrt(r @ r)), x, x, 1, box=3).sum()
        return pair_reduce(lambda a, b: jnp.exp(-jnp.linalg.norm(a - b)), x, x).sum()

    jax.jit(jax.value_and_grad(energy)).lower(jnp.ones((9, 3)))
    for program in programs:
        assert sorted(step[0] for step in program.steps if step[0] in ("exp", "sqrt")) == [
            "exp",
            "sqrt",
        ]
    assert len(programs) == 2


@pytest.mark.parametrize("by_tree", [False, True])
def test_a_value_and_its_gradient_share_one_sort(programs, by_tree):
    def energy(x, box):
        points = {"points": build_tree(x, box=box)} if by_tree else {"points": x, "box": box}
        return radius_reduce(lambda r, *_: r @ r, x, **points, radius=1, exclude_self=True).sum()

    both = jax.jit(jax.value_and_grad(energy, (0, 1)))
    text = both.lower(jnp.ones((9, 3)), 3 * jnp.eye(3)).compile().as_text()
    targets = re.findall(r'custom_call_target="jaxops15_(columns|tree|pair_formula)_v1"', text)
    assert sorted(targets) == ["columns", "pair_formula", "pair_formula", "tree"]
    assert [program.mutual for program in programs] == [True, True]


@pytest.mark.arithmetic
def test_the_bits_are_the_same_on_any_number_of_threads():
    source = """
        import hashlib, jax, jax.numpy as jnp, jaxops15, numpy as np
        def f(r, *_):
            return jnp.exp(-r @ r) * r[0]
        def energy(x, box, radius):
            return jnp.sin(jaxops15.radius_reduce(f, x, x, radius, box=box)).sum()
        def of_all(x):
            return jnp.sin(jaxops15.pair_reduce(lambda a, b: f(a - b), x, x)).sum()
        near = jax.jit(jax.value_and_grad(energy, (0, 1)))
        x = np.random.default_rng(0).random((12_000, 3), "float32")
        found = [near(20 * x, 20.0, radius) for radius in (2.0, 6.0)]
        found += [near(20 * x + 999 * (x > 0.5), 9999.0, 2.0), jax.grad(of_all)(9 * x[:3000])]
        print(hashlib.sha256(np.concatenate([*map(np.ravel, jax.tree.leaves(found))])).hexdigest())
    """
    digest = functools.partial(run_code, source)
    assert digest(PJRT_NPROC="1") == digest(PJRT_NPROC="64")
