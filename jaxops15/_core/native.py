"""Loads the compiled modules and registers their handlers with XLA."""

import importlib
import importlib.util
import os
import pathlib
import re
from types import ModuleType

import jax

# The one target of all users' kernels, and that of their formulas.
CUSTOM, FORMULA = "elementwise", "pair_formula"


def target(kernel: str) -> str:
    """The custom-call target of a kernel.

    Exported programs store this name. A change to a target's operands, attributes or meaning needs
    a new version, beside which the old one keeps working. From the second on, it ends the name.
    """
    return f"jaxops15_{kernel}" + "_v1" * (not re.search(r"_v\d+$", kernel))


def _library(name: str) -> pathlib.Path:
    return pathlib.Path(str(cpu.__file__)).with_name(f"libkernels_{name}.so")


def _instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs and that were built, from the slowest up."""
    names = tuple(name for name in cpu.instruction_sets() if _library(name).exists())
    if not names:
        raise ImportError(
            f"jaxops15 has no kernels for this processor, which runs "
            f"{', '.join(cpu.instruction_sets())}. Reinstall it without JAXOPS15_PORTABLE=OFF."
        )
    return names


def use_instruction_set(name: str) -> None:
    """Switches the CPU kernels, also under programs that are already compiled."""
    global instruction_set
    if name not in INSTRUCTION_SETS:
        raise ValueError(
            f"JAXOPS15_CPU_ISA is {name!r}, but this processor runs {', '.join(INSTRUCTION_SETS)} "
            "of the sets that were built. Choose one of those, or unset it to get the fastest."
        )
    cpu.load_kernels(str(_library(name)))
    instruction_set = name


def _runtime_ffi_version() -> tuple[int, int]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    major, minor = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)
    return int(major), int(minor)


def _xla_accepts(module: ModuleType) -> bool:
    """Only XLA knows its oldest version, and it tells by refusing a handler.

    JAX's own function would put the question off until the back end starts, where a refusal stops
    all of JAX. A jaxlib without this private one gets the benefit of the doubt.
    """
    try:
        register = importlib.import_module("jaxlib._jax").register_custom_call_target
        register(f"{module.__name__}.probe", module.custom_handler, "cpu", api_version=1)
    except jax.errors.JaxRuntimeError as error:
        return "API version" not in str(error)
    except (ImportError, AttributeError, TypeError):
        pass
    return True


def _import(name: str) -> ModuleType:
    """A compiled module that this JAX can load.

    JAX takes a handler of any version in silence, and may then fail to start its back end.
    """
    module = importlib.import_module(f"jaxops15.{name}")
    built, running = module.ffi_version, _runtime_ffi_version()
    if built == running or (built[0] == running[0] and built < running and _xla_accepts(module)):
        return module
    raise ImportError(
        f"jaxops15 was built for XLA FFI {built[0]}.{built[1]}, which JAX {jax.__version__} "
        f"(FFI {running[0]}.{running[1]}) cannot load. "
        f"Upgrade {'JAX' if built > running else 'jaxops15'}, or rebuild jaxops15 against this JAX "
        "with pip install --no-build-isolation."
    )


def handlers_of(module: ModuleType) -> dict[str, object]:
    return {**module.handlers, CUSTOM: module.custom_handler, FORMULA: module.formula_handler}


def _register(module: ModuleType, platform: str) -> None:
    for kernel, handler in handlers_of(module).items():
        jax.ffi.register_ffi_target(target(kernel), handler, platform=platform)


def _load_cuda() -> str | None:
    """Registers the CUDA handlers, or says why not and what to do."""
    if importlib.util.find_spec("jaxops15._cuda") is None:
        return (
            "jaxops15 was built without CUDA, because nvcc was not found or JAXOPS15_CUDA was OFF; "
            "put nvcc on PATH and reinstall it"
        )
    try:
        _register(_import("_cuda"), "CUDA")
    except ImportError as error:
        return f"the CUDA module did not load ({error}); reinstall jaxops15 on this machine"
    return None


if importlib.util.find_spec("jaxops15._cpu") is None:
    raise ImportError(
        "jaxops15 is not compiled for this Python. Run `pip install .` in its folder."
    )

cpu = _import("_cpu")
INSTRUCTION_SETS = _instruction_sets()
instruction_set: str
use_instruction_set(os.environ.get("JAXOPS15_CPU_ISA") or INSTRUCTION_SETS[-1])

_register(cpu, "cpu")
for _kernel in handlers_of(cpu):
    jax.ffi.register_ffi_target_as_batch_partitionable(target(_kernel))
CUDA_ABSENT_REASON = _load_cuda()
