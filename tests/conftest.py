"""The back ends that the tests run on.

A test of arithmetic takes `backend`, and runs once on each: every instruction set of this
processor, the CUDA kernels under emulation with their threads in both orders, a real GPU both as it
is and as if it had one multiprocessor, and the plain-JAX reference. `native` leaves out the
reference, and `cuda` has one back end for each way to run the CUDA kernels. A test of
transformations takes `platform`, which has one of each kind, or `native_platform`. Other tests get
the fastest CPU kernels.

A test with a back end's name among its parameters gets that back end's markers, for `pytest -m`.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import os
import pathlib
from collections.abc import Callable
from types import ModuleType
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from jax.interpreters import mlir
from plugins.cases import MARKERS

import jaxops15
from jaxops15._core import lowering
from jaxops15._core import native as modules
from jaxops15._core.kernel import KERNELS
from jaxops15._custom.backends import serve_saved_programs
from jaxops15._jit import source
from jaxops15._jit.backends import BACKENDS, Backend
from jaxops15._jit.cpu_compiler import SystemCompiler
from jaxops15._pairs.formulas import cost, primitive
from jaxops15._pairs.tree import search

pytest_plugins = ["plugins.caches", "plugins.public_calls", "plugins.selection", "plugins.sharing"]

# Compiling thousands of tiny programs is most of the tests' time, and LLVM need not optimise them,
# except for a GPU, where XLA supports no less. XLA's own passes stay on, and the tests that start a
# process run with XLA's defaults. A graph that is replayed calls no handler, so it would neither
# see `set_device` nor record its launches. The caller's flags come last, and so they win.
os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_backend_optimization_level=0" * (importlib.util.find_spec("jax_plugins") is None),
        "--xla_cpu_parallel_codegen_split_count=1",
        "--xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11)),
        "--xla_gpu_enable_command_buffer=",
        os.environ.get("XLA_FLAGS", ""),
    ]
).strip()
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

NATIVE = [name for name in MARKERS if name != "reference"]

# JAX keys its caches by this, so programs that were lowered in one way are never run for another.
lowered_as = jax.make_user_context("cpu")
evaluated_by = jax.make_user_context("choice")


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
    if importlib.util.find_spec(simulator.module) is None:
        pytest.skip("jaxops15 was built without JAXOPS15_EMULATE_CUDA")
    module = importlib.import_module(simulator.module)
    for name, handler in modules.handlers_of(module).items():
        jax.ffi.register_ffi_target(emulated_target(name), handler, platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(emulated_target(name))
    module.set_watched(True)
    return module


@functools.cache
def hardware():
    if reason := jaxops15.info().cuda_absent_reason:
        pytest.skip(f"no GPU: {reason}")
    module = importlib.import_module("jaxops15._cuda")
    module.set_watched(True)
    return module


def emulated_compiler(capability=90):
    """Stands in for NVRTC. The emulation's platform.h is found first."""
    headers = pathlib.Path(__file__).with_name("emulation")
    # The cache's key has the flags, but of the headers only the package's own.
    digest = hashlib.sha256(b"".join(map(pathlib.Path.read_bytes, sorted(headers.rglob("*.h")))))
    flags = ["-O1", f"-I{headers}", f"-DEMULATION={digest.hexdigest()}", emulation().__file__]
    return SystemCompiler(flags)


@dataclasses.dataclass(frozen=True)
class Simulator:
    """What runs the emulated back ends. checks/ptx.py puts the PTX interpreter in its place."""

    module: str = "jaxops15._cuda_emulated"
    compiler: Callable = emulated_compiler
    capability: int = 90


simulator = Simulator()


def uses_nvrtc(backend):
    if "emulated" in backend:
        return simulator.compiler is not emulated_compiler
    return backend.startswith("cuda")


@functools.cache
def emulated_backend():
    """Runs the CUDA form of users' kernels."""
    backend = Backend(
        emulation(), "cuda", simulator.compiler, lambda: [simulator.capability], emulated_target
    )
    serve_saved_programs(backend)
    return backend


@dataclasses.dataclass(frozen=True)
class Cuda:
    """One way to run the CUDA kernels, as the `cuda` fixture gives it."""

    module: ModuleType  # It has the functions of ffi/cuda_watch.h.
    target: Callable[[str], str]  # Of a kernel's handler.
    capability: int = 90


# The innermost `using` of a CUDA back end is last.
cuda_in_use = []


@contextlib.contextmanager
def running_on(cuda, multiprocessors=0):
    cuda.module.set_device(multiprocessors=multiprocessors)
    cuda_in_use.append(cuda)
    try:
        yield
    finally:
        cuda_in_use.pop()
        cuda.module.set_device()


@contextlib.contextmanager
def using(name):
    if name == "reference":
        with (
            lowered_as("reference"),
            mock.patch.object(primitive, "_plan", return_value=[]),
            mock.patch.object(search, "MOST_AXES", 0),
        ):
            yield name
    elif name.startswith("cuda-emulated"):
        emulation().set_reversed(name.endswith("reversed"))
        with (
            lowered_as("emulated"),
            mock.patch.dict(BACKENDS, cpu=emulated_backend()),
            running_on(Cuda(emulation(), emulated_target, simulator.capability)),
        ):
            yield name
    elif name in ("cuda", "cuda-small"):
        module, device = hardware(), jax.devices("cuda")[0]
        cuda = Cuda(module, modules.target, int(device.compute_capability.replace(".", "")))
        # With one multiprocessor, small arrays take the paths of large ones.
        with jax.default_device(device), running_on(cuda, int(name == "cuda-small")):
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


@pytest.fixture
def by_blocks():
    """Users' formulas are evaluated by XLA, however small they are."""
    with evaluated_by("blocks"), mock.patch.object(cost, "may_suit_steps", return_value=False):
        yield


@pytest.fixture
def by_steps():
    """They are compiled, however large they are. One that cannot be gives a warning."""

    def can_be_written(formula, near, programs, platform):
        return all(source.instructions(program, platform) < np.inf for program in programs)

    always = {"may_suit_steps": lambda *_: True, "is_small": lambda _: True}
    with (
        evaluated_by("steps"),
        mock.patch.multiple(cost, suits_steps=can_be_written, **always),
        mock.patch.object(source, "MOST_FRAME_BYTES", np.inf),
    ):
        yield


@pytest.fixture(params=[*NATIVE, "reference"])
def backend(request):
    with using(request.param) as name:
        yield name


@pytest.fixture(params=NATIVE)
def native(request):
    with using(request.param) as name:
        yield name


@pytest.fixture(params=[modules.INSTRUCTION_SETS[-1], "cuda-emulated", "cuda", "reference"])
def platform(request):
    with using(request.param) as name:
        yield name


@pytest.fixture(params=[modules.INSTRUCTION_SETS[-1], "cuda-emulated", "cuda"])
def native_platform(request):
    with using(request.param) as name:
        yield name


@pytest.fixture(params=["cuda-emulated", "cuda"])
def cuda(request):
    with using(request.param):
        yield cuda_in_use[-1]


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
