"""Gets a user's program into a native module: from memory, from the disk or from a compiler."""

import importlib
import threading
from collections.abc import Callable, Iterable
from types import ModuleType

import jax

from jaxops15._core import maps, native
from jaxops15._custom import cache, compilers
from jaxops15._custom.definition import DEFINITIONS
from jaxops15._custom.program import Program

TARGET = native.target(native.CUSTOM)
SCRATCH = {"cuda": maps.map_scratch}


def build(program: Program, platform: str, compiler: compilers.Compiler) -> bytes:
    texts = program.texts(platform)

    def compile_first() -> bytes:
        for text in texts:
            try:
                return compiler.compile(text)
            except compilers.Rejected as rejection:
                log = str(rejection)  # The last text is the plainest, and so is its log.
        raise ValueError(program.explain(compiler.name, log))

    key = [texts, native.cpu.version, compilers.headers_digest(), compiler.identity]
    return cache.cached(key, compile_first)


class Backend:
    """A native module, and the code that it has been given.

    Args:
        module: Whose handler runs the code.
        platform: Whose form of a program it takes: "cpu" or "cuda".
        compiler: Makes the compiler for a GPU's compute capability, which is 0 on the CPU.
        capabilities: Lists those of this machine.
        target: Of the handler.
    """

    def __init__(
        self,
        module: ModuleType,
        platform: str,
        compiler: Callable[[int], compilers.Compiler],
        capabilities: Callable[[], Iterable[int]],
        target: str = TARGET,
    ) -> None:
        self.target = target
        self.scratch = SCRATCH.get(platform)
        self._module, self._platform = module, platform
        self._compiler, self._capabilities = compiler, capabilities
        self._loaded: dict[tuple, list[int]] = {}
        self._lock = threading.Lock()
        module.set_custom_provider(self._provide)

    def prepare(self, program: Program) -> None:
        for capability in self._capabilities():
            self._add(program, capability)

    def _add(self, program: Program, capability: int) -> None:
        d = program.definition
        key = (d.digest, program.order, program.float64, capability)
        variant = (*key, capability or native.instruction_set)
        with self._lock:
            if variant not in self._loaded:
                compiler, flat = self._compiler(capability), bool(capability) and program.flat
                code = build(program, self._platform, compiler)
                handles = compiler.load(code, ["jaxops15_entry", *["jaxops15_flat"] * flat])
                self._loaded[variant] = handles if flat else [*handles, 0]
        shape = len(d.arguments), d.outputs, d.indexed
        self._module.add_custom_kernel(*key, *shape, program.instructions, *self._loaded[variant])

    def _provide(self, name: str, digest: str, order: int, float64: bool, capability: int) -> str:
        """Serves a program that was lowered elsewhere. It returns why not, for XLA to raise."""
        if digest not in DEFINITIONS:
            return (
                f"this process has not defined the kernel {name!r} (digest {digest[:12]}). Before "
                "running the program, call jaxops15.elementwise with the same arguments, source, "
                "preamble, outputs and indexed as when it was exported."
            )
        try:
            self._add(Program(DEFINITIONS[digest], order, float64), capability)
        except (ValueError, RuntimeError, OSError) as error:
            return str(error)
        return ""


def _gpu_capabilities() -> set[int]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:  # Lowering for a GPU needs none.
        return set()
    return {int(device.compute_capability.replace(".", "")) for device in devices}


BACKENDS = {
    "cpu": Backend(
        native.cpu, "cpu", lambda _: compilers.for_cpu(native.instruction_set), lambda: [0]
    )
}
if not native.CUDA_ABSENT_REASON:
    _cuda = importlib.import_module("jaxops15._cuda")
    BACKENDS["cuda"] = Backend(_cuda, "cuda", compilers.Nvrtc, _gpu_capabilities)
