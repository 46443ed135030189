"""Random functions of a pair, made of the operations that compile, and random ways to call them.

Every value is a vector of three. What jumps, such as a comparison, reads only values that are
computed without rounding, so that the kernels and XLA must agree on which side they are.
"""

import dataclasses
import functools
import inspect
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.scipy import special
from pairwise import all_pairs

import jaxops15

TABLE = np.float32(np.sin(np.arange(12)).reshape(4, 3))
KNOTS = np.float32([-2, -0.75, 0.5, 1.25])
RADIUS = 2.83


@jax.custom_jvp
def steep(a):
    return jnp.tanh(a)


steep.defjvp(lambda a, t: (steep(*a), (2 + steep(*a)) * t[0]))


def only_in_reverse(real):
    wave = jax.custom_vjp(jnp.sin)
    wave.defvjp(lambda a: (wave(a), a), lambda a, g: (2 * jnp.cos(a) * g,))
    return wave(real)


def rounded_to(dtype):  # Without the barrier, XLA may skip the rounding.
    return lambda exact: lax.optimization_barrier((exact * 37).astype(dtype)).astype(exact.dtype)


def of_real(function, domain=lambda a: a):
    return lambda real: function(domain(real))


def running(total, pair):
    return total * jnp.cos(pair[0]) + pair[1], total


# Each parameter's name says which pool it is drawn from, up to a digit.
SMOOTH = [
    *map(of_real, [jnp.sin, jnp.cos, jnp.tanh, jnp.arctan, jnp.arcsinh, special.erf, special.erfc]),
    *map(of_real, [nn.relu, nn.gelu, nn.silu, nn.softplus, nn.elu, nn.sigmoid, nn.log_sigmoid]),
    *map(of_real, [nn.softmax, nn.logsumexp, jnp.cumsum, jnp.mean, jnp.max, jnp.flip, jnp.abs]),
    *map(of_real, [steep, lax.stop_gradient, jax.jit(jnp.negative), jax.checkpoint(jnp.sin)]),
    *(
        of_real(f, lambda a: 0.9 * jnp.tanh(a))
        for f in (jnp.exp, jnp.exp2, jnp.expm1, jnp.sinh, jnp.cosh, jnp.tan, jnp.arcsin, jnp.arccos)
    ),
    *(
        of_real(f, lambda a: 0.9 * jnp.sin(a))
        for f in (jnp.arctanh, jaxops15.atanh, jnp.log1p, jnp.prod, jnp.cumprod, jnp.var)
    ),
    *(
        of_real(f, lambda a: 1.5 + a * a)
        for f in (jnp.log, jnp.log2, jnp.log10, jnp.sqrt, jnp.cbrt, lax.rsqrt, jnp.arccosh)
    ),
    *(of_real(lambda a, p=p: (2 + jnp.sin(a)) ** p) for p in (-3, -1.5, -0.7, -0.5, 0.5, 1.5, 2.0)),
    only_in_reverse,
    lambda real, real2: real + real2,
    lambda real, real2: real - 0.3 * real2,
    lambda real, real2: real * jnp.tanh(real2),
    lambda real, real2: real / (2 + real2 * real2),
    lambda real, real2: (2 + jnp.cos(real)) ** jnp.sin(real2),
    lambda real, real2: jnp.logaddexp(real, real2),
    lambda real, real2: jnp.arctan2(real, 1 + real2 * real2),
    lambda real, exact: jnp.maximum(real, exact + 0.01),
    lambda real: jnp.clip(real, -0.61, 0.83),
    lambda real, real2: jnp.cross(real, jnp.sin(real2)),
    lambda real, real2: real @ jnp.cos(real2) / 3,
    lambda real, real2: jnp.einsum("i,j,kj->ik", jnp.sin(real), real2, TABLE).mean(1),
    lambda real: jnp.linalg.norm(jnp.append(real, 1)),
    lambda real, real2: jnp.diag(jnp.tril(jnp.diag(real) + real2) @ TABLE[1:]),
    lambda real, real2: jnp.concatenate([real, real2])[np.array([4, 0, 2])],
    lambda real: jnp.pad(real, 1)[::2] + jnp.roll(real, 1),
    lambda real: jnp.tile(real, 2).reshape(3, 2).T[1],
    lambda real: real.at[1].multiply(2.0).at[0].add(real[2]),
    lambda real, whole: real[whole % 3],
    lambda real, whole: real * jnp.asarray(TABLE).at[whole[0] % 6].get(mode="fill", fill_value=1),
    lambda real, real2, whole: real.at[whole[1] % 4].set(real2[0]),
    lambda real, real2, whole: real.at[whole % 5].add(real2),
    lambda real, real2, whole: lax.dynamic_update_slice(real, real2[:2], [whole[2]]),
    lambda real, whole: lax.dynamic_slice(jnp.tile(real, 2), [whole[0] % 5], [3]),
    lambda real, whole: real * nn.one_hot(whole[0] % 3, 3),
    lambda real, real2, exact: jnp.where(exact > 0.25, real, real2),
    lambda real, real2, exact: lax.cond(exact[0] < exact[2], lambda: real, lambda: jnp.sin(real2)),
    lambda real, whole: lax.switch(whole[0] % 4, [jnp.sin, jnp.cos, jnp.negative], real),
    lambda real, real2: lax.scan(running, real[0], (real, real2), reverse=True)[1],
    lambda real, real2: lax.fori_loop(0, 3, lambda i, t: t * jnp.sin(real2[i]) + 1, real),
    lambda real, real2: jax.grad(lambda c: jnp.sin(c - real2).prod())(real),
    lambda real, real2: jax.vmap(jnp.multiply, (0, None))(real, jnp.sin(real2)).sum(0) / 2,
    lambda real: jax.checkpoint(jnp.cos, policy=jax.checkpoint_policies.dots_saveable)(real),
    lambda real, exact: jnp.interp(exact, KNOTS, jnp.append(real, 1)),
    lambda real, real2: jaxops15.addcmul(real, jnp.sin(real2), real, value=0.5),
    lambda real, real2: jaxops15.paired_distances(jnp.sin(real), 3 + jnp.sin(real2)),
    lambda real, real2: jaxops15.cdist(real[:, None], real2[:1, None], metric="sqeuclidean")[:, 0],
    lambda real: lax.stop_gradient(jnp.sin(real)).at[1].apply(jnp.exp),
    lambda whole: jnp.sin(whole % 17 * 0.5),
]
EXACT = [
    *(lambda exact, f=f: f(exact) for f in (jnp.floor, jnp.ceil, jnp.round, jnp.trunc, jnp.sign)),
    *(lambda exact, t=t: rounded_to(t)(exact) / 64 for t in (jnp.bfloat16, jnp.float8_e5m2)),
    lambda exact: rounded_to(jnp.float16)(exact * 3) / 128,
    lambda exact: lax.reduce_precision(exact, 5, 2),
    lambda exact, exact2: jnp.clip(exact - exact2, -3, 3),
    lambda exact, exact2: jnp.minimum(exact, exact2[::-1]),
    lambda exact, exact2: jnp.where(exact2 < 0, exact % 0.75, jnp.fmod(exact, 1.25)),
    lambda exact, exact2: jnp.copysign(exact, exact2),
]
WHOLE = [
    lambda exact: (exact * 40).astype("int32"),
    lambda exact: (exact * 99).astype("int8"),
    lambda exact: jnp.searchsorted(KNOTS, exact),
    lambda exact, exact2: jnp.argmax(exact) + (exact <= exact2) - (exact == exact2).any(),
    lambda whole, whole2: whole * whole2 + whole2[::-1],
    lambda whole, whole2: whole // (whole2 % 7 + 1) - abs(whole2),
    lambda whole, whole2: lax.rem(whole, whole2 | 1) ^ ~whole2,
    lambda whole, whole2: (whole << whole2 % 5) & (whole2 >> 1),
    lambda whole, whole2: lax.mul(whole.astype("int8"), whole2.astype("int8"), out_dtype="int32"),
    lambda whole, whole2: whole.astype("uint8") * 7 + whole2.astype("uint8"),
    lambda whole, whole2: whole.astype("uint32") // 3 > whole2.astype("uint32"),
    lambda whole: whole.astype("uint32") >> 20,
    lambda whole: lax.population_count(whole),
    lambda whole: jnp.cumsum(jnp.clip(whole, -9, 50)) * jnp.sign(whole),
]
OPERATIONS = {"real": SMOOTH, "exact": EXACT, "whole": WHOLE}


class RandomFunction:
    """Of two rows and a shared vector."""

    def __init__(self, seed, length):
        self.seed = seed
        choose = random.Random(seed)
        kinds = choose.choices([*OPERATIONS], [7, 1, 2], k=length)
        self.steps = [(kind, choose.choice(OPERATIONS[kind])) for kind in kinds]
        self.has_forward_mode = ("real", only_in_reverse) not in self.steps

    def __call__(self, a, b, c):
        choose = random.Random(self.seed)
        # Columns that are not read are left out, by a gather.
        b = jnp.append(b[1:], a[0]) if choose.random() < 0.5 else b
        pools = {"exact": [a, b, c, a - b], "real": [a * c, b, a - b]}
        pools["whole"] = [(8 * (a - b)).astype("int32")]
        for kind, operation in self.steps:
            parameters = inspect.signature(operation).parameters.values()
            names = [p.name.rstrip("2") for p in parameters if p.default is p.empty]
            operands = [choose.choice(pools[name][-4:]) for name in names]
            operands = operands if kind == "real" else lax.stop_gradient(operands)
            value = jnp.broadcast_to(operation(*operands), 3)
            pools[kind].append(value.astype("int32" if kind == "whole" else a.dtype))
        # Every value counts, and the last term breaks ties between pairs.
        values = [*pools["real"], *pools["exact"], *(w % 13 * 0.25 for w in pools["whole"])]
        total = sum(choose.uniform(0.5, 1) * jnp.arcsinh(v).astype(a.dtype) for v in values)
        return total / 4 + jnp.sin(5 * b)


def reduced(values, reduce, counts=True):
    """Along the second dimension. A minimum's derivative is that of its first place."""
    if reduce == "sum":
        return jnp.where(counts, values, 0).sum(1)
    if reduce == "logsumexp":
        return nn.logsumexp(values, 1, where=counts)
    places = jnp.where(counts, values, jnp.inf).argmin(1, keepdims=True)
    return jnp.take_along_axis(values, places, 1)[:, 0]


def by_pair_reduce(f, x, y, reduce):
    return jaxops15.pair_reduce(f, x, y, reduce)


def densely(f, x, y, reduce):
    return reduced(all_pairs(f, x, y), reduce)


def by_radius_reduce(f, x, y, reduce):
    return jaxops15.radius_reduce(lambda d, a, b: f(a, b) + d, x, y, RADIUS, x, y, reduce)


def densely_within(f, x, y, reduce):
    displacements = y - x[:, None]
    near = (displacements**2).sum(-1, keepdims=True) <= RADIUS**2
    return reduced(all_pairs(f, x, y) + displacements, reduce, near)


def by_cdist(f, x, y, _):
    return jaxops15.cdist(x, y, metric=lambda a, b: f(a, b).sum())


def as_matrix(f, x, y, _):
    return all_pairs(f, x, y).sum(-1)


CALLERS = (by_pair_reduce, densely), (by_radius_reduce, densely_within), (by_cdist, as_matrix)
ARRIVALS = "passed", "closed over", "gathered"


def gathered(constant):
    """XLA evaluates a gather of constants while it compiles, and may lay it out by columns."""
    if not np.ndim(constant):
        return constant
    return jnp.asarray(np.roll(constant, 1, -1))[..., np.roll(np.arange(constant.shape[-1]), -1)]


def folding_jit(function):
    """conftest.py saves time with a flag, which would hide how XLA folds those constants."""
    options = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
    return jax.jit(function, compiler_options=options)


def trusted_jit(function):
    """In JAX 0.10, XLA's YNNPACK fusions get some sums of broadcast products wrong."""
    options = {"xla_cpu_experimental_ynn_fusion_type": ""} if jax.__version_info__ < (0, 12) else {}
    return jax.jit(function, compiler_options=options)


@dataclasses.dataclass(frozen=True)
class Case:
    """Consecutive seeds go through the callers, the reductions and the ways to arrive."""

    seed: int
    dtype: str = "float32"
    order: int = 1
    length: int = 14

    @functools.cached_property
    def function(self):
        return RandomFunction(self.seed, self.length)

    @functools.cached_property
    def operands(self):
        """Multiples of 1 / 64. No row of x is without a neighbour."""
        rng = np.random.default_rng(self.seed)
        x, y, c = (rng.integers(-128, 128, shape) / 64 for shape in ((19, 3), (27, 3), (3,)))
        y[:19] = x + rng.integers(-64, 64, x.shape) / 64
        return [a.astype(self.dtype) for a in (x, y, c)]

    @property
    def arrivals(self):
        """Of x, y and c."""
        return [ARRIVALS[k] for k in np.unravel_index((2 * 3 + 10 * self.seed) % 27, (3, 3, 3))]

    @property
    def passed(self):
        return {i: a for i, a in enumerate(self.operands) if self.arrivals[i] == "passed"}

    def summary(self, call, passed, others):
        """The values, and the derivatives in what is passed. `others()` gives the rest."""
        reduce = ["sum", "logsumexp", "min"][(self.seed + self.seed // 3) % 3]

        def values(passed):
            x, y, c = (a for _, a in sorted((others() | passed).items()))
            return call(lambda a, b: self.function(a, b, c), x, y, reduce)

        def loss(passed):
            return jnp.arcsinh(values(passed)).sum()

        def penalty(passed):
            return sum(jnp.arcsinh(g).sum() for g in jax.grad(loss)(passed).values())

        found = {"values": values(passed)}
        if passed:
            found["gradient"] = jax.grad(loss)(passed)
        if passed and self.function.has_forward_mode:
            found["tangent"] = jax.jvp(values, [passed], [jax.tree.map(jnp.cos, passed)])[1]
        if passed and self.order > 1:
            found["second"] = jax.grad(penalty)(passed)
        return found

    def check(self):
        ours, plain = CALLERS[self.seed % 3]
        rest = {i: a for i, a in enumerate(self.operands) if i not in self.passed}

        def actual(passed):
            return self.summary(
                ours,
                passed,
                lambda: {
                    i: gathered(a) if self.arrivals[i] == "gathered" else a for i, a in rest.items()
                },
            )

        expected = trusted_jit(lambda a, b: self.summary(plain, a, lambda: b))(self.passed, rest)
        tolerance = 1000 * np.finfo(self.dtype).eps
        for way, function in {"under jit": folding_jit(actual), "eagerly": actual}.items():
            found = jax.tree.leaves_with_path(function(self.passed))
            for (path, a), e in zip(found, jax.tree.leaves(expected), strict=True):
                assert np.isfinite(e).all()
                message = f"{path} of {ours.__name__} {way}, with x, y and c {self.arrivals}"
                np.testing.assert_allclose(
                    a, e, 0, tolerance * max(1, abs(e).max()), False, message
                )
