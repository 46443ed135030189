"""Histograms, components and farthest points: exported, on meshes and on any number of threads."""

import jax
import numpy as np
import pytest
from conftest import lowered_as
from jax import P, export
from plugins.sharing import once
from probes import assert_trees_close
from processes import run_code
from test_export import as_cpu_program
from test_sharding import check, each_kind, make_mesh

import jaxops15

each_dimension = pytest.mark.parametrize("d", [3, 9])


def summaries(x, w, ids):
    """With segments, and with a box if there can be one."""
    options = {"segment_ids": ids, "box": 1.0 if x.shape[-1] == 3 else None, "where": w > 0.1}
    radius = 0.07 * x.shape[-1]

    def histogram(w):
        own = {"weights": (w, w), "exclude_self": True, "num_segments": 2}
        return jaxops15.pair_histogram(x, x, [0, radius, 2 * radius], **own, **options)

    return (
        histogram(w),
        jax.grad(lambda w: (histogram(w) ** 2).sum())(w),
        jaxops15.radius_components(x, radius, **options),
        jaxops15.farthest_points(x, 5, start=1, num_segments=2, **options),
    )


def arguments(rng, *shape):
    x, w = (np.float32(rng.uniform(size=own)) for own in (shape, shape[:-1]))
    return x, w, rng.integers(-1, 2, shape[:-1], "int32")


@each_dimension
@pytest.mark.halved
def test_one_program_serves_every_size(platform, rng, d):
    if platform == "cuda":
        pytest.skip("the emulation runs this program")
    target = {"cuda-emulated": "cuda", "reference": "tpu"}.get(platform, "cpu")
    specs = export.symbolic_args_specs(arguments(rng, 9, d), (f"m, {d}", "m", "m"))
    with lowered_as("cpu"):
        options = {"platforms": [target], "disabled_checks": jaxops15.export_checks()}
        program = export.export(jax.jit(summaries), **options)(*specs)
        args = arguments(rng, 70, d)
        expected = once(lambda: jax.device_get(jax.jit(summaries)(*args)))
    program = export.deserialize(program.serialize())
    call = program.call if target == "cpu" else as_cpu_program(program, target).call
    assert_trees_close(call(*args), expected)


@each_dimension
@each_kind
@pytest.mark.parametrize("batch", [(), (4,)], ids=["rows", "batch"])
@pytest.mark.halved
def test_any_array_may_be_split(rng, kind, batch, d):
    gathers = not batch or (kind == "auto" and d > 8)
    check(summaries, arguments(rng, *batch, 24, d), [P("a")] * 3, make_mesh(kind), gathers=gathers)


@each_dimension
@pytest.mark.halved
def test_inside_shard_map_and_under_strict_promotion(rng, d):
    def local(*args):
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            return summaries(*args)

    mapped = jax.shard_map(local, out_specs=P("a"))
    args, expected = arguments(rng, 4, 24, d), jax.vmap(summaries)
    check(mapped, args, [P("a")] * 3, make_mesh("explicit"), expected=expected)


@each_dimension
def test_memory_is_linear(d):
    small = arguments(np.random.default_rng(0), 1, d)
    types = (jax.ShapeDtypeStruct((10**6, *a.shape[1:]), a.dtype) for a in small)
    memory = jax.jit(summaries).lower(*types).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 500 * 10**6


@pytest.mark.arithmetic
def test_the_bits_do_not_depend_on_the_number_of_threads():
    source = """
        import hashlib, jax, jaxops15, numpy as np
        rng = np.random.default_rng(0)
        def results(x, w, radius):
            def histogram(w):
                return jaxops15.pair_histogram(x, x, np.linspace(0, 2 * radius, 9), weights=(w, w))
            return (
                jax.value_and_grad(lambda w: histogram(w) @ np.arange(8.0))(w),
                jaxops15.radius_components(x, radius),
                jaxops15.farthest_points(x, 50),
            )
        found = [
            jax.jit(results, static_argnums=2)(rng.random((m, d)), rng.normal(size=m), radius)
            for m, d, radius in ((50_000, 3, 0.024), (2000, 9, 0.45))
        ]
        print(hashlib.sha256(b"".join(a.tobytes() for a in jax.tree.leaves(found))).hexdigest())
    """
    assert run_code(source, PJRT_NPROC="1") == run_code(source, PJRT_NPROC="16")
