"""The native handlers: malformed calls, failed allocations and threads."""

import concurrent.futures
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import emulated_target
from processes import run_code
from table import bce

import jaxops15
from jaxops15._core.native import target

EUCLIDEAN = {"metric": "euclidean", "p": np.float64(2)}


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def of(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


X, Y, D = f32(2, 4), f32(3, 4), f32(2, 3)
SEARCH = [X, Y, of("bool", 3), of("int32", 2)]
SUM = {**EUCLIDEAN, "kernel": "exp", "reduction": "logsumexp"}
MALFORMED = [
    ("atanh", [], [X], {}, "expected 1 operands, got 0"),
    ("atanh", [X, X], [X], {}, "expected 1 operands, got 2"),
    ("atanh", [X], [X, X], {}, r"expected \d results"),
    ("atanh", [X], [f32(8)], {}, "equal ranks"),
    ("atanh", [X], [Y], {}, r"dimension 0 of shape \(3, 4\) does not broadcast with size 2"),
    ("atanh", [f32(1, 4)], [Y], {}, "no operand has dimension 0"),
    ("atanh", [f32(0)], [f32(5)], {}, "does not broadcast"),
    ("atanh", [of("int32", 4)], [f32(4)], {}, "expected bool, float16"),
    ("atanh", [f32(4)], [of("bool", 4)], {}, "must have a floating dtype"),
    ("atanh", [of("float16", 4)], [of("float64", 4)], {}, "both be float64"),
    ("addcmul", [X, X, Y, X], [X], {}, "does not broadcast"),
    ("bce_mean", [X] * 6, [f32(1, 4)], {}, "the count's shape"),
    ("cdist", [X], [D], EUCLIDEAN, "expected 2 operands"),
    ("cdist", [f32(4), Y], [D], EUCLIDEAN, "expected matrices"),
    ("cdist", [X, f32(3, 5)], [D], EUCLIDEAN, r"ends in \(3, 4\), got \(3, 5\)"),
    ("cdist", [X, Y], [f32(3, 2)], EUCLIDEAN, r"ends in \(2, 3\)"),
    ("cdist", [f32(5, 2, 4), Y], [f32(5, 2, 3)], EUCLIDEAN, "equal ranks"),
    ("cdist", [f32(5, 2, 4), f32(1, 3, 4)], [f32(1, 2, 3)], EUCLIDEAN, "must be 5"),
    ("cdist", [of("bool", 2, 4), Y], [D], EUCLIDEAN, "expected floating dtypes"),
    ("cdist", [X, Y], [D], {}, "cannot read attribute"),
    ("cdist", [X, Y], [D], {"metric": "euclidean", "p": np.int32(7)}, "cannot read attribute p"),
    ("cdist", [X, Y], [D], {**EUCLIDEAN, "metric": "nearest"}, 'no kernel has metric "nearest"'),
    ("cdist", [X, Y], [D], {"metric": "minkowski", "p": np.float64(np.nan)}, "with p = nan"),
    ("cdist_vjp_x1", [D, X, Y, D], [Y], EUCLIDEAN, r"ends in \(2, 4\)"),
    ("cdist_vjp_x2", [D, X, Y, of("float16", 2, 3)], [Y], EUCLIDEAN, "float32 or float64"),
    ("cdist_vjp_x1", [D, X, Y, D], [X], {**EUCLIDEAN, "metric": "mismatches"}, "no derivative"),
    ("cdist_jvp_x2", [X, X, Y, D], [D], EUCLIDEAN, r"ends in \(3, 4\)"),
    ("cdist", [X, Y, f32(1, 3)], [D], EUCLIDEAN, r"ends in \(1, 4\)"),
    ("cdist", [X, Y, of("float16", 1, 4)], [D], EUCLIDEAN, "must all be float32 or float64"),
    ("cdist", [X, Y, f32(1, 4)], [D], {**EUCLIDEAN, "metric": "dot"}, "for these operands"),
    ("cdist", [X, Y], [D], {**EUCLIDEAN, "metric": "hamming"}, "for these operands"),
    ("cdist", [X, Y, f32(1, 4)], [D], {**EUCLIDEAN, "metric": ""}, "no kernel has metric"),
    ("cdist_vjp_x2", [D, X, Y, D], [Y], {**EUCLIDEAN, "metric": "euclidean_weights"}, "no deriv"),
    ("paired", [X, Y], [D], EUCLIDEAN, r"ends in \(1, 4\)"),
    ("pdist", [Y, Y], [f32(4)], EUCLIDEAN, r"ends in \(3\), got \(4\)"),
    ("pdist", [Y, X], [f32(3)], EUCLIDEAN, r"ends in \(3, 4\)"),
    ("knn", SEARCH, [f32(2, 4), of("int32", 2, 4)], EUCLIDEAN, "4 neighbours among 3"),
    ("knn", SEARCH, [D, of("int32", 2, 2)], EUCLIDEAN, r"ends in \(2, 3\)"),
    ("knn", SEARCH, [D, of("int8", 2, 3)], EUCLIDEAN, "indices must be int32"),
    ("knn", [X, Y, f32(3), SEARCH[3]], [D, of("int32", 2, 3)], EUCLIDEAN, "must be boolean"),
    ("kernel_sum", [X, Y], [f32(2, 1), f32(2, 2)], {**SUM, "reduction": "sum"}, "some values"),
    ("kernel_sum", [X, Y], [f32(2, 1), f32(2, 2)], {**SUM, "kernel": "rbf"}, "unknown kernel"),
    ("kernel_sum", [X, Y], [f32(2, 1), f32(2, 2)], {**SUM, "metric": "canberra"}, "no kernel has"),
    ("kernel_sum", [f32(2, 0), f32(3, 0)], [f32(2, 1), f32(2, 2)], SUM, "end in their scale"),
    ("kernel_sum_vjp_w", [f32(2, 1), X, Y, f32(2, 1), f32(2, 2)], [D], SUM, "expected 6 operands"),
    ("to_square", [f32(4), of("bool", 3)], [f32(3, 3)], {}, r"ends in \(3\), got \(4\)"),
    ("to_condensed", [f32(3, 3)], [of("int8", 3)], {}, "must have one dtype"),
]


@pytest.mark.parametrize(("kernel", "operands", "results", "attributes", "message"), MALFORMED)
@pytest.mark.arithmetic
def test_a_malformed_call_is_an_error(kernel, operands, results, attributes, message, native):
    name = emulated_target(kernel) if "emulated" in native else target(kernel)
    scratch = [of("uint8", 64)] * native.startswith("cuda")
    with jax.enable_x64():
        call = jax.ffi.ffi_call(name, results + scratch)
        arrays = [np.ones(a.shape, a.dtype) for a in operands]
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"jaxops15 {kernel}: .*{message}"):
            jax.block_until_ready(call(*arrays, **attributes))


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space as Linux does")
def test_a_failed_allocation_is_an_error_and_the_process_lives_on():
    # The gradient is cut into parts, whose partial results are the kernel's largest allocation.
    source = """
        import jax, jaxops15, numpy as np, resource
        x, y = jax.device_put((np.ones((96, 256), "float32"), np.zeros((16384, 256), "float32")))
        _, pullback = jax.vjp(lambda x: jaxops15.cdist(x, y), x)
        g = jax.block_until_ready(jax.numpy.ones((96, 16384)))
        compiled = jax.jit(lambda pullback, g: pullback(g)).lower(pullback, g).compile()
        jax.block_until_ready(compiled(pullback, g))
        limits = resource.getrlimit(resource.RLIMIT_AS)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**20, limits[1]))
        try:
            jax.block_until_ready(compiled(pullback, g))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        print(compiled(pullback, g)[0][0, 0])
    """
    output = run_code(source, MALLOC_ARENA_MAX="1", MALLOC_MMAP_THRESHOLD_="65536")
    assert "jaxops15 cdist_vjp_x1: out of memory" in output
    assert output.endswith("\n1024.0\n")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs processor affinity")
@pytest.mark.arithmetic
def test_the_bits_do_not_depend_on_the_number_of_threads():
    source = """
        import hashlib, os, sys
        os.sched_setaffinity(0, list(os.sched_getaffinity(0))[: int(sys.argv[1])])
        import jax, jaxops15, numpy as np
        x = np.random.default_rng(0).normal(size=(3000, 300)).astype("float32")
        def results(x):
            loss = lambda x, w: jaxops15.binary_cross_entropy_with_logits(x, 1, w)
            long = x.reshape(-1, 100_000)
            return (
                jax.value_and_grad(loss, (0, 1))(x, x[0]),
                jax.vjp(jaxops15.cdist, x[:20], x)[1](x.T[:20]),
                jaxops15.cdist(long, long, 1),
                jaxops15.knn(x[:9], x, 2),
                jax.value_and_grad(
                    lambda x: jaxops15.kernel_matmul(x[:9], x, x, scale=0.01, metric="dot").sum()
                )(x),
            )
        bits = b"".join(a.tobytes() for a in jax.tree.leaves(results(x)))
        print(hashlib.sha256(bits).hexdigest())
    """
    assert run_code(source, 1) == run_code(source, 1024)


def test_many_calls_at_once_do_not_wait_for_each_other(rng):
    batches = [jnp.asarray(a) for a in rng.normal(size=(8, 400, 200)).astype("float32")]

    def work(x):
        return jaxops15.cdist(x, x), bce(jnp.tile(x, 4), 1)

    expected = jax.tree.leaves([work(x) for x in batches])
    together = jax.jit(lambda batches: [work(x) for x in batches])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for results in pool.map(together, [batches] * 20, timeout=120):
            for actual, e in zip(jax.tree.leaves(results), expected, strict=True):
                np.testing.assert_array_equal(actual, e)
