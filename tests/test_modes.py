"""JAX's modes, and the libraries that people train with."""

import contextlib

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from probes import along, assert_trees_close, loss_of, scalar
from processes import run_code
from table import MAIN, MAIN_DISTANCES, bce, each

import jaxops15


@contextlib.contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@each(MAIN + MAIN_DISTANCES)
@pytest.mark.parametrize(
    "mode",
    [
        jax.enable_x64,
        strict,
        jax.debug_nans,
        jax.disable_jit,
        jax.checking_leaks,
        jax.enable_checks,
    ],
    ids=["x64", "strict", "debug_nans", "disable_jit", "checking_leaks", "enable_checks"],
)
@pytest.mark.halved
def test_a_mode_changes_no_result(op, mode, rng):
    def derivatives(f):
        return along(jax.value_and_grad(loss_of(f)))(args), f(*args)

    args = op.arguments(rng)
    expected = jax.jit(lambda: derivatives(op.plain))()
    with mode(*[True] * (mode in (jax.debug_nans, jax.enable_checks))):
        actual = derivatives(op.function)
    assert_trees_close(actual, expected)


def test_strict_promotion_casts_labels_and_refuses_what_jax_numpy_does():
    x = jnp.zeros(4, "bfloat16")
    with strict():
        for labels in (jnp.ones(4, bool), jnp.ones(4, "int32"), 1):
            loss = bce(x, labels, pos_weight=2, where=jnp.ones(4, bool), dtype="float32")
            np.testing.assert_allclose(loss, 2 * np.log(2), 1e-6)
        assert jaxops15.addcmul(x, x, 2, value=0.5).dtype == x.dtype
        assert (
            jaxops15.cdist(jnp.ones((2, 2), int), jnp.ones((2, 2), int), np.inf).dtype == "float32"
        )
        with pytest.raises(ValueError, match="strict"):
            jaxops15.addcmul(x, x, jnp.ones(4))


def test_debug_nans_finds_a_nan():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jaxops15.atanh(jnp.array([2.0]))


@each(MAIN)
def test_eval_shape(op, rng):
    args = op.arguments(rng, "bfloat16")
    ours, plain = jax.eval_shape(op.function, *args), jax.eval_shape(op.plain, *args)
    assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype)


@each(MAIN)
def test_donation(op, platform, rng):
    def step(*args):
        gradients = jax.grad(scalar(op.function), op.argnums)(*args)
        return gradients, op.function(*args)

    args = op.arguments(rng)
    expected = jax.block_until_ready(jax.jit(step)(*args))
    assert_trees_close(jax.jit(step, donate_argnums=op.argnums)(*args), expected, 0)
    assert args[0].is_deleted()


def test_a_donated_input_may_become_the_result(backend):
    x = jnp.arange(1.0, 5001.0)
    result = jax.jit(lambda x: jaxops15.reciprocal(x), donate_argnums=0)(x)
    np.testing.assert_allclose(result, 1 / np.arange(1, 5001), 1e-7)


def test_the_persistent_compilation_cache(tmp_path):
    source = """
        import jax, jaxops15, numpy as np
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        def loss(x):
            logits = jaxops15.addcmul(1, jaxops15.cdist(x, x), jaxops15.atanh(x[0]))
            return jaxops15.binary_cross_entropy_with_logits(logits, jaxops15.reciprocal(2 + x))
        gradient = jax.jit(jax.grad(loss))(np.eye(2, dtype="float32") / 2)
        print(gradient.tolist(), sum(hits))
    """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    cold, warm = (run_code(source, **cache).rsplit(maxsplit=1) for _ in range(2))
    assert (cold[1], warm[1]) == ("0", "1")
    assert cold[0] == warm[0]


class Classifier(equinox.Module):
    centres: jax.Array
    radius: jax.Array
    p: float = equinox.field(static=True)

    def __call__(self, point):
        distances = jaxops15.cdist(jaxops15.atanh(point)[None], self.centres, self.p)[0]
        return jaxops15.addcmul(3, distances, jaxops15.reciprocal(self.radius), value=-3)


def test_an_equinox_module_trains_with_optax(rng):
    labels = rng.random(64) < 0.5
    points = np.tanh(labels[:, None] - 0.5 + 0.1 * rng.normal(size=(64, 3))).astype("float32")
    model, optimiser = Classifier(jnp.zeros((1, 3)), jnp.ones(1), 3.0), optax.adam(0.05)

    @equinox.filter_jit
    def step(model, state):
        loss, gradient = equinox.filter_value_and_grad(
            lambda model: bce(jax.vmap(model)(points)[:, 0], labels)
        )(model)
        updates, state = optimiser.update(gradient, state)
        return equinox.apply_updates(model, updates), state, loss

    state = optimiser.init(model)
    for _ in range(100):
        model, state, loss = step(model, state)
    assert loss < 0.2
    np.testing.assert_array_equal(jax.vmap(model)(points)[:, 0] > 0, labels)
