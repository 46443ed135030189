"""The back ends that the tests run on.

A test that takes `backend` runs once on each: every instruction set of this processor, the CUDA
kernels under emulation with their threads in both orders, a real GPU if there is one, and the
plain-JAX reference. `native` leaves out the reference. Other tests get the fastest CPU kernels.
"""

import collections
import contextlib
import functools
import importlib
import importlib.util
import os
import pathlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from jax.interpreters import mlir

import jaxops15
from jaxops15._core import lowering
from jaxops15._core import native as modules
from jaxops15._core.kernel import KERNELS
from jaxops15._custom.backends import BACKENDS, Backend
from jaxops15._custom.compilers import SystemCompiler

# Compiling thousands of tiny programs is most of the tests' time, and LLVM need not optimise them.
# XLA's own passes stay on, and the tests that start a process run with XLA's defaults.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several workers may share a GPU.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_device", "cpu")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
settings.load_profile("seeded")

NATIVE = ["baseline", "avx2", "avx512", "cuda-emulated", "cuda-emulated-reversed", "cuda"]

# JAX keys its caches by this, so programs that were lowered in one way are never run for another.
lowered_as = jax.make_user_context("cpu")


def emulated_target(kernel):
    return modules.target(kernel).replace("jaxops15", "emulated")


def lower(kernel, ctx, *operands, **params):
    emulated = lowered_as.value == "emulated"
    if lowered_as.value == "reference" or (emulated and not kernel.cuda_scratch):
        return lowering.lower_reference(kernel, ctx, *operands, **params)
    target = emulated_target(kernel.name) if emulated else modules.target(kernel.name)
    scratch = kernel.cuda_scratch if emulated else None
    return lowering.lower_native(kernel, target, scratch, ctx, *operands, **params)


for kernel in KERNELS.values():
    mlir.register_lowering(kernel.primitive, functools.partial(lower, kernel), platform="cpu")


def pytest_terminal_summary(terminalreporter):
    """Says why tests were skipped, once per reason."""
    skipped = terminalreporter.stats.get("skipped", [])
    for reason, count in collections.Counter(report.longrepr[2] for report in skipped).items():
        terminalreporter.write_line(f"{count} x {reason}")


@functools.cache
def emulation():
    if importlib.util.find_spec("jaxops15._cuda_emulated") is None:
        pytest.skip("jaxops15 was built without JAXOPS15_EMULATE_CUDA")
    module = importlib.import_module("jaxops15._cuda_emulated")
    for name, handler in {**module.handlers, modules.CUSTOM: module.custom_handler}.items():
        jax.ffi.register_ffi_target(emulated_target(name), handler, platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(emulated_target(name))
    return module


def emulated_compiler(capability=90):
    """Stands in for NVRTC. The emulation's platform.h is found first."""
    headers = pathlib.Path(__file__).with_name("emulation")
    return SystemCompiler(["-O1", f"-I{headers}", emulation().__file__])


@functools.cache
def emulated_backend():
    """Runs the CUDA form of users' kernels."""
    target = emulated_target(modules.CUSTOM)
    return Backend(emulation(), "cuda", emulated_compiler, lambda: [90], target)


@contextlib.contextmanager
def using(name):
    if name == "reference":
        with lowered_as("reference"):
            yield name
    elif name.startswith("cuda-emulated"):
        emulation().set_reversed(name.endswith("reversed"))
        with lowered_as("emulated"), mock.patch.dict(BACKENDS, cpu=emulated_backend()):
            yield name
    elif name == "cuda":
        if reason := jaxops15.info().cuda_absent_reason:
            pytest.skip(f"no GPU: {reason}")
        with jax.default_device(jax.devices("cuda")[0]):
            yield name
    else:
        if name not in modules.INSTRUCTION_SETS:
            pytest.skip(f"this processor has no {name}")
        before = modules.instruction_set
        modules.use_instruction_set(name)
        try:
            yield name
        finally:
            modules.use_instruction_set(before)


@pytest.fixture(params=[*NATIVE, "reference"])
def backend(request):
    with using(request.param) as name:
        yield name


@pytest.fixture(params=NATIVE)
def native(request):
    with using(request.param) as name:
        yield name


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jnp.dtype(request.param)


@pytest.fixture(params=["float32", "float64"])
def wide_dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jnp.dtype(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="session")
def _cache_kernels_apart(tmp_path_factory):
    """The tests neither trust nor fill the user's own cache."""
    with mock.patch.dict(os.environ, JAXOPS15_CACHE_DIR=str(tmp_path_factory.mktemp("kernels"))):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Each compiled program holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()
