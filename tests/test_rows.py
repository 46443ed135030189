"""Sorts, selections and scans as their callers see them: arguments, types and errors."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from probes import kernels_in
from processes import run_code
from rows import KERNELS, assert_same_bits

import jaxops15
from jaxops15._core.native import target


def in_jax(name):
    if name == "mean_var":
        return lambda a, axis=None, *, ddof=0, keepdims=False: (
            jnp.mean(a, axis, keepdims=keepdims),
            jnp.var(a, axis, ddof=ddof, keepdims=keepdims),
        )
    return getattr(lax if name in ("sort_key_val", "top_k") else jnp, name)


def ramp(*shape, dtype="float32"):
    """Small whole numbers with ties, whose sums, and means over powers of two, are exact."""
    return (np.arange(np.prod(shape, dtype=int)) * 7 % 5).reshape(shape).astype(jnp.dtype(dtype))


A = ramp(2, 4, 2, 2)
UNARY = [name for name in KERNELS if name not in ("sort_key_val", "top_k")]
CALLS = [
    *((name, [A], {}) for name in UNARY),
    ("sort", [np.asfortranarray(A), None], {"descending": True}),
    ("sort", [ramp(3, 0)], {}),
    ("sort", [ramp(7, dtype="float8_e4m3fn")], {}),
    ("argsort", [A, np.int8(-3)], {"dtype": "uint8", "descending": True}),
    ("argsort", [ramp(0, 3)], {}),
    ("sort_key_val", [A, ramp(*A.shape, dtype="int8"), 1], {}),
    ("top_k", [A, 4], {"axis": 1}),
    ("top_k", [A, 0], {}),
    ("argmax", [A], {"keepdims": True}),
    ("argmax", [3.0], {}),
    ("argmin", [A, 1], {"keepdims": True}),
    ("argmin", [ramp(0, 3), 1], {}),
    ("cumsum", [A > 1, 0], {}),
    ("cumsum", [A > 1, 0, "float16"], {}),
    ("cumsum", [A - 2.5, 1, "int8"], {}),
    ("cumsum", [A - 2, 1, bool], {}),
    ("cumsum", [3, 0], {}),
    ("cumsum", [ramp(0, 3), 0], {}),
    ("mean_var", [A, (-1, 1)], {"keepdims": True, "ddof": 4}),
    ("mean_var", [A, 0], {"ddof": 2}),
    ("mean_var", [A, ()], {}),
    ("mean_var", [ramp(4, 2, dtype="int32"), 0], {}),
    ("mean_var", [A > 1, 1], {}),
    ("mean_var", [2.0], {}),
    ("mean_var", [ramp(0, 3), 0], {}),
    ("mean_var", [ramp(0, 3), 1], {}),
]


@pytest.mark.parametrize(("name", "args", "options"), CALLS)
def test_a_call_means_what_it_does_in_jax(name, args, options):
    def call(function):
        return jax.tree.leaves(function(*args, **options))

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        ours = call(getattr(jaxops15, name))
    for actual, expected in zip(ours, jax.jit(lambda: call(in_jax(name)))(), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    with jax.enable_x64():
        wide = [
            jax.eval_shape(lambda f=f: call(f)) for f in (getattr(jaxops15, name), in_jax(name))
        ]
    assert [a.dtype for a in wide[0]] == [a.dtype for a in wide[1]]


def test_elements_that_only_move_stay_weakly_typed():
    weak, strong = jnp.full(3, 1.0), jnp.ones(3)
    results = jaxops15.sort(weak), *jaxops15.sort_key_val(strong, weak), *jaxops15.top_k(weak, 1)
    assert [jax.typeof(a).weak_type for a in results] == [True, False, True, True, False]


def test_an_unstable_sort_sorts():
    a = ramp(40)
    for result in (jaxops15.sort(a, stable=False), a[jaxops15.argsort(a, stable=False)]):
        assert_same_bits(result, np.sort(a))


def test_only_a_differentiated_sort_pays_for_indices():
    assert kernels_in(jaxops15.sort, A) == ["sort"]
    assert kernels_in(jax.grad(lambda a: jaxops15.sort(a).prod()), A) == ["argsort"]


@pytest.mark.parametrize(
    ("name", "axis"), [("sort", 1), ("argmax", 3), ("cumsum", None), ("mean_var", (0, 2, 3))]
)
def test_xla_need_not_copy_the_operand(name, axis):
    function = jax.jit(lambda a: getattr(jaxops15, name)(a, axis))
    compiled = function.lower(ramp(8, 64, 4, 4)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024


def shaped(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


HUGE = shaped("bool", 2**31 + 1)
WRONG = [
    *((name, [A * 1j], {}, TypeError, "a must be real, not complex64") for name in UNARY),
    ("top_k", [A * 1j], {"k": 1}, TypeError, "operand must be real"),
    ("sort_key_val", [A, A * 1j], {}, TypeError, "values must be real"),
    *(
        (name, [A], {"axis": 4}, ValueError, r"axis=4 is out of range .* from -4 to 3")
        for name in ("sort", "argsort", "argmax", "argmin", "cumsum")
    ),
    ("sort", [1.0], {}, ValueError, r"axis=-1 is out of range for an input of shape \(\)"),
    ("sort", [[2, 1]], {}, TypeError, "must be an array or a scalar, not list"),
    ("sort", [A], {"axis": 1.0}, TypeError, "axis must be an integer"),
    ("argsort", [A], {"dtype": "float32"}, TypeError, "dtype must be an integer type"),
    ("argsort", [ramp(129)], {"dtype": "int8"}, ValueError, "length 129 .* int8 cannot hold"),
    ("sort_key_val", [A, A[0]], {}, ValueError, r"values have shape \(4, 2, 2\)"),
    ("sort_key_val", [A, A], {"dimension": -5}, ValueError, "dimension=-5 is out of range"),
    ("top_k", [A], {"k": 3}, ValueError, "k=3 is out of range .* from 0 to 2"),
    ("top_k", [A], {"k": -1}, ValueError, "k=-1 is out of range"),
    ("top_k", [A, 1], {}, TypeError, "k must be an integer that is known while tracing"),
    ("top_k", [A], {"k": 1, "axis": 7}, ValueError, "axis=7 is out of range"),
    ("top_k", [HUGE], {"k": 1}, ValueError, "int32 cannot hold"),
    ("argmax", [HUGE], {}, ValueError, "int32 cannot hold. Set jax_enable_x64"),
    ("argmax", [ramp(3, 0)], {}, ValueError, "empty sequence"),
    ("argmin", [ramp(3, 0)], {"axis": 1}, ValueError, "empty sequence"),
    ("argmax", [A], {"axis": (0, 1)}, TypeError, "axis must be an integer"),
    ("cumsum", [A], {"dtype": "complex64"}, TypeError, "dtype must be real"),
    ("mean_var", [A], {"axis": (1, -3)}, ValueError, "at most once"),
    ("mean_var", [A], {"axis": 4}, ValueError, "does not fit an input of rank 4"),
    ("mean_var", [A], {"ddof": "1"}, TypeError, "ddof must be a Python or NumPy number"),
    ("mean_var", [A], {"ddof": np.nan}, ValueError, "ddof must be finite"),
]


@pytest.mark.parametrize(("name", "args", "options", "error", "message"), WRONG)
def test_a_wrong_call_names_its_cause(name, args, options, error, message):
    with pytest.raises(error, match=f"{name}: .*{message}"):
        jax.eval_shape(lambda *args: getattr(jaxops15, name)(*args, **options), *args)


X, INDICES = shaped("float32", 200, 3), shaped("int32", 200, 3)
ROW, TOP = shaped("float32", 1, 3), [shaped("float32", 2, 3), shaped("int32", 2, 3)]
PIECES = shaped("float32", 2, 1, 5, 3)
ORDER = {"stable": 1, "descending": 0}
MALFORMED = [
    ("sort", [X, X], [X], ORDER, "expected 1 operands, got 2"),
    ("sort", [shaped("float32", 4)], [shaped("float32", 4)], ORDER, "at least 2 dimensions"),
    ("sort", [X], [ROW], ORDER, r"result 0 must have shape \(200, 3\), not \(1, 3\)"),
    ("sort", [X], [INDICES], ORDER, "result 0 must have the dtype of operand 0"),
    ("sort", [X], [X], {"stable": 1}, "cannot read attribute descending"),
    ("sort", [X], [X], {**ORDER, "descending": 2}, "must be 0 or 1, not 2"),
    ("argsort", [X], [X], ORDER, "indices must have an integer dtype"),
    ("argsort", [X], [shaped("int8", 200, 3)], ORDER, "cannot number 200 elements"),
    ("sort_key_val", [X, ROW], [X, X], ORDER, "operand 1 must have shape"),
    ("sort_key_val", [X, X], [X, INDICES], ORDER, "result 1 must have the dtype"),
    ("top_k", [X], TOP[:1], {"k": 2}, "expected 2 results"),
    ("top_k", [X], TOP, {"k": 3}, r"must have shape \(3, 3\)"),
    ("top_k", [ROW], TOP, {"k": 2}, "k must be from 0 to 1, not 2"),
    ("argmax", [shaped("float32", 0, 3)], [shaped("int32", 3)], {}, "an empty row"),
    ("argmin", [X], [INDICES], {}, r"must have shape \(3\)"),
    ("cumsum", [INDICES], [X], {"reverse": 0}, "must have the dtype"),
    ("cumsum", [shaped("bool", 2, 3)], [shaped("bool", 2, 3)], {"reverse": 0}, "hold numbers"),
    ("mean_var", [X], [ROW, ROW], {"ddof": 0.0}, "at least 4 dimensions"),
    ("mean_var", [PIECES], [ROW, shaped("float16", 1, 3)], {"ddof": 0.0}, "one floating dtype"),
    ("mean_var", [PIECES], [ROW, ROW], {"ddof": np.inf}, "ddof must be finite"),
]


@pytest.mark.parametrize(("kernel", "operands", "results", "attributes", "message"), MALFORMED)
def test_a_malformed_custom_call_is_an_error(kernel, operands, results, attributes, message):
    arrays = [np.ones(a.shape, a.dtype) for a in operands]
    typed = {name: np.array(value)[()] for name, value in attributes.items()}
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"jaxops15 {kernel}: .*{message}"):
        jax.block_until_ready(jax.ffi.ffi_call(target(kernel), results)(*arrays, **typed))


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space as Linux does")
def test_a_failed_allocation_is_an_error_and_the_process_lives_on():
    # The result takes 16 MiB, and the words that are sorted 32.
    source = """
        import jax, jaxops15, numpy as np, resource
        x = jax.device_put(-np.arange(2**22, dtype="float32"))
        jaxops15.argsort(x).block_until_ready().delete()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 20 * 2**20, limits[1]))
        try:
            jaxops15.argsort(x).block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        print(np.asarray(jaxops15.argsort(x))[-2])
    """
    output = run_code(source, MALLOC_ARENA_MAX="1", MALLOC_MMAP_THRESHOLD_="65536")
    assert "jaxops15 argsort: out of memory" in output
    assert output.endswith("\n1\n")
