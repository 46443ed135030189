"""Every handler, called directly with a valid call that has been tampered with at random.

A stray read or write shows under the emulation, which checks each access, and under the sanitizers.
"""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import emulated_target, using
from jax import ShapeDtypeStruct
from rows import assert_same_bits

from checks.calls import HANDLED, SIZES, RawCall, valid_call
from jaxops15._core import native
from jaxops15._core.signature import Call
from jaxops15._custom.definition import define

pytestmark = pytest.mark.arithmetic

# Of each test, for each handler. Every call compiles a program, so CI affords few.
ROUNDS = int(os.environ.get("MALFORMED_ROUNDS", 4))
DTYPES = ["bool", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
DTYPES += ["float16", "bfloat16", "float32", "float64"]
WILD = {
    str: [
        "",
        "hamming",
        "dot",
        "minkowski",
        "chebyshev_ties",
        "sum",
        "mean",
        "matern52",
        "?",
        "xw",
        "v",
    ],
    np.int64: [-(2**63), -1, 0, 1, 5, 2**32 + 1],
    np.ndarray: [[0], [-1], [0, 0], [5, 2**62], [1, 1, 1]],
    np.float64: [-np.inf, -1, 0, 1e-300, 3, 1e300, np.inf, np.nan],
}
# The checks are the same for every instruction set, and in either order of threads.
HANDLERS = [
    (name, backend)
    for backend in (native.instruction_set, "cuda-emulated", "cuda")
    for name, kernel in HANDLED.items()
    if kernel.cuda_scratch or not backend.startswith("cuda")
]


class Handler:
    def __init__(self, name, backend):
        self.name, self.kernel = name, HANDLED.get(name)
        self.target = emulated_target(name) if "emulated" in backend else native.target(name)
        self.takes_scratch = backend.startswith("cuda")
        self.rng = np.random.default_rng(list(name.encode()))

    def valid_call(self, scratch=64, **options):
        call = valid_call(self.kernel, **options)
        space = (ShapeDtypeStruct((scratch,), np.uint8),) * self.takes_scratch
        return call.but(results=call.results + space)

    def accepts(self, call):
        """The only other way out is the handler's own complaint about its arguments."""
        print(call)  # For when there is no way out.
        try:
            self.results = call.run(self.target, call.arguments(self.rng))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not re.match(f"INVALID_ARGUMENT: .*jaxops15 {self.name}: ", str(error)):
                raise
            return False
        return True

    def succeeds(self, call):
        """The emulation fills results and scratch with NaN, so this finds what was not written."""
        return self.accepts(call) and not any(np.isnan(a).any() for a in self.results)


@pytest.fixture
def handler(name, backend):
    with using(backend):
        yield Handler(name, backend)


def each(handlers):
    return pytest.mark.parametrize(("name", "backend"), handlers)


def pick(rng, options):
    return options[rng.integers(len(options))]


def edited(call, rng, edit, side=None, scratch=True):
    """The call with `edit` applied to one of its arrays."""
    side = side or pick(rng, ["operands", "results"] if call.operands else ["results"])
    arrays = list(getattr(call, side))
    ignored = call.placeholders if side == "operands" else ()
    checked = [i for i, a in enumerate(arrays) if a.dtype != np.uint8 and i not in ignored]
    i = pick(rng, range(len(arrays)) if scratch else checked)
    arrays[i] = edit(arrays[i])
    return call.but(**{side: tuple(arrays)})


def resized(a, rng, size):
    shape = list(a.shape)
    if shape:
        i = rng.integers(len(shape))
        shape[i] = size(shape[i])
    return a.update(shape=tuple(shape))


def mistakes(call, rng):
    """Changes to a valid call that no handler may accept."""

    def one_array(edit, side=None):
        return edited(call, rng, edit, side, scratch=False)

    yield call.but(operands=call.operands[: rng.integers(len(call.operands))][:-1])
    yield call.but(operands=call.operands + call.operands[:1] * 2)
    yield call.but(results=call.results[:1] + call.results)
    if len(call.results) > 1:
        yield call.but(results=call.results[:-1])
    yield one_array(lambda a: a.update(shape=pick(rng, [a.shape[1:], (1, *a.shape), ()])))
    yield one_array(lambda a: a.update(shape=(a.shape[0] + 1, *a.shape[1:])), "operands")
    yield one_array(lambda a: resized(a, rng, lambda size: size + 1), "results")
    yield one_array(lambda a: a.update(dtype=pick(rng, [jnp.complex64, jnp.float8_e5m2])))
    if call.attributes:
        name = pick(rng, list(call.attributes))
        others = {k: v for k, v in call.attributes.items() if k != name}
        yield call.but(attributes=others)
        # JAX's caches would take a float that equals the valid integer for that integer.
        mistyped = pick(rng, [np.float32(0.25), np.ones(2, "int64")])
        yield call.but(attributes=others | {name: mistyped})


def gamble(call, rng):
    """One change, after which a call may or may not be valid."""
    dtype = jnp.dtype(pick(rng, DTYPES))
    match rng.integers(6):
        case 0:
            return edited(call, rng, lambda a: resized(a, rng, lambda _: pick(rng, [0, 1, 1, 9])))
        case 1:
            return edited(call, rng, lambda a: a.update(dtype=dtype))
        case 2:
            operands, results = (
                tuple(a.update(dtype=dtype) if a.dtype == np.float32 else a for a in side)
                for side in (call.operands, call.results)
            )
            return call.but(operands=operands, results=results)
        case 3:
            return call.but(operands=tuple(rng.permutation(np.array(call.operands, object))))
        case 4 if call.attributes:
            name, value = pick(rng, list(call.attributes.items()))
            kind = np.array if isinstance(value, np.ndarray) else type(value)
            wild = kind(pick(rng, WILD[type(value)]))
            return call.but(attributes=call.attributes | {name: wild})
    return edited(call, rng, lambda a: a.update(shape=(1, *a.shape[1:])))


def test_every_handler_has_a_kernel():
    assert set(native.cpu.handlers) == set(HANDLED)


@each(HANDLERS)
@pytest.mark.halved
def test_a_mistake_is_refused(handler):
    call = handler.valid_call()
    for mistake in handler.rng.permutation([*mistakes(call, handler.rng)])[:ROUNDS]:
        assert not handler.accepts(mistake)
    assert handler.succeeds(call)


@each(HANDLERS)
@pytest.mark.halved
def test_any_call_is_run_or_refused_and_does_no_harm(handler):
    valid = handler.valid_call()
    arguments = valid.arguments(handler.rng)
    expected = valid.run(handler.target, arguments)[: len(handler.kernel.signature.results)]
    rng = handler.rng
    for _ in range(ROUNDS):
        sizes = {letter: pick(rng, [0, 1, 2, size, size, 33]) for letter, size in SIZES.items()}
        batch = pick(rng, [(), (0,), (3,), (2, 3)])
        call = handler.valid_call(
            pick(rng, [0, 1, 999]), sizes=sizes, batch=batch, weighted=rng.random() < 0.3
        )
        for _ in range(rng.integers(3)):
            call = gamble(call, rng)
        handler.accepts(call)
    assert_same_bits(valid.run(handler.target, arguments)[: len(expected)], expected)


@pytest.mark.parametrize("backend", [native.instruction_set, "cuda-emulated", "cuda"])
def test_any_call_of_a_users_kernel_is_run_or_refused(backend):
    definition = define(["a", "b"], "return {a * b, a + index};", "", 2, True, "pair")
    array, origin = (ShapeDtypeStruct(shape, np.float32) for shape in ((2, 3), (1, 1)))
    attributes = {"name": "pair", "digest": definition.digest, "output": np.int64(0)}
    attributes |= {"wrt": np.zeros(0, "int64"), "parts": np.ones(2, "int64")}
    with using(backend):
        handler = Handler(native.CUSTOM, backend)
        scratch = (ShapeDtypeStruct((64,), np.uint8),) * handler.takes_scratch
        valid = RawCall((array, array, origin, origin), (array, array, *scratch), attributes)
        for _ in range(10 * ROUNDS):
            handler.accepts(gamble(valid, handler.rng))
        assert not handler.accepts(valid.but(operands=valid.operands[1:]))
        assert handler.succeeds(valid)


@each([(name, backend) for name, backend in HANDLERS if backend.startswith("cuda")])
@pytest.mark.halved
def test_any_amount_of_scratch_will_do(handler):
    kernel = handler.kernel
    if kernel.signature.results == [""]:
        jobs = [{"batch": (3000, 3), "sum_axes": (0,)}] * (kernel.name != "bce_mean")
    elif "tree" in kernel.name:
        jobs = [{}]
    else:  # For tensor cores, and for rows that are cut into parts.
        shapes = {"n": 33, "m": 70, "d": 17}, {"n": 2, "m": 3, "d": 1100}
        jobs = [{"batch": (), "sizes": sizes} for sizes in shapes]
    for job in jobs:
        valid = valid_call(kernel, **job)
        attributes = ("k", 2), *valid.attributes.items()
        call = Call(np.dtype("float32"), False, job.get("sum_axes", ()), attributes)
        wanted = kernel.cuda_scratch(valid.operands, call)
        for size in {0, *handler.rng.integers(wanted + 1, size=ROUNDS // 4).tolist()}:
            assert handler.succeeds(handler.valid_call(size, **job))

    call = handler.valid_call()
    floats = call.results[-1].update(dtype=np.float32)
    assert not handler.accepts(call.but(results=(*call.results[:-1], floats)))
