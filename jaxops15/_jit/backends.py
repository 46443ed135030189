"""Gets code into a native module: from memory, from the disk or from a compiler."""

import hashlib
import importlib
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import ModuleType
from typing import Any

import jax

from jaxops15._core import compat, native
from jaxops15._jit import cache, compilers, source, steps
from jaxops15._jit.cpu_compiler import for_cpu
from jaxops15._jit.nvrtc import Nvrtc


class Backend:
    """A native module, and the code that it has been given.

    Args:
        module: Whose handlers run the code.
        platform: Whose form of a program it takes: "cpu" or "cuda".
        compiler: Makes the compiler for a GPU's compute capability, which is 0 on the CPU.
        capabilities: Lists those of this machine.
        target: From a handler's name to its target.
    """

    def __init__(
        self,
        module: ModuleType,
        platform: str,
        compiler: Callable[[int], compilers.Compiler],
        capabilities: Callable[[], Iterable[int]],
        target: Callable[[str], str] = native.target,
    ) -> None:
        self.module, self.platform, self.target = module, platform, target
        self.capabilities, self._compiler = capabilities, compiler
        self._loaded: dict[tuple, list[int]] = {}
        self._lock = threading.Lock()
        module.set_formula_provider(as_provider(self._add_saved_formula))

    def handles(
        self,
        key: Hashable,
        capability: int,
        build: Callable[[compilers.Compiler], bytes],
        symbols: Sequence[str],
    ) -> list[int]:
        """Of some functions in the code that `build` makes, which is loaded once for each key."""
        variant = key, capability or native.instruction_set
        with self._lock:
            if variant not in self._loaded:
                compiler = self._compiler(capability)
                self._loaded[variant] = compiler.load(build(compiler), symbols)
            return self._loaded[variant]

    def add_formula(self, program: steps.Program, capability: int, digest: str = "") -> None:
        """Gives the handler a program's code. A saved program brings its own digest."""
        (text, scratch), digest = source.write(program, self.platform), digest or program.digest

        def build(compiler: compilers.Compiler) -> bytes:
            try:
                return cache.cached(cache_key(text, compiler), lambda: (compiler.compile(text), {}))
            except compilers.Rejected as log:
                raise RuntimeError(f"{compiler.name} failed on a formula's code:\n{log}") from None

        (entry,) = self.handles(digest, capability, build, ["jaxops15_entry"])
        columns = dict(zip(steps.INPUTS, program.columns, strict=True))
        self.module.add_formula(
            digest=digest,
            capability=capability,
            entry=entry,
            reducer=steps.REDUCERS.index(program.reducer),
            float64=program.float64,
            within=program.within,
            own=columns["own"],
            other=columns["other"],
            parameters=columns["parameter"] + program.table,
            pairs=columns["pair"],
            for_own=program.for_own,
            for_other=program.for_other,
            mutual=program.mutual,
            totals=program.totals,
            deposits=program.deposits,
            deposited=program.deposited,
            scratch=scratch,
            instructions=program.cost,
        )

    def _add_saved_formula(self, digest: str, text: bytes, capability: int) -> None:
        program = steps.parse(text)
        if digest != hashlib.sha256(text).hexdigest():
            raise ValueError("the steps of a saved formula do not have the digest that it names")
        self.add_formula(program, capability, digest)


def as_provider(add: Callable[..., None]) -> Callable[..., str]:
    """For a module to call if a program was lowered elsewhere. It returns what XLA is to raise."""

    def provide(*call: object) -> str:
        try:
            add(*call)
        except (ValueError, RuntimeError, OSError) as error:
            return str(error)
        return ""

    return provide


def cache_key(text: object, compiler: compilers.Compiler) -> list:
    return [text, native.cpu.version, compilers.headers_digest(), compiler.identity]


def _gpu_capabilities() -> set[int]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:  # Lowering for a GPU needs none.
        return set()
    return {int(device.compute_capability.replace(".", "")) for device in devices}


BACKENDS = {
    "cpu": Backend(native.cpu, "cpu", lambda _: for_cpu(native.instruction_set), lambda: [0])
}
if not native.CUDA_ABSENT_REASON:
    _cuda = importlib.import_module("jaxops15._cuda")
    BACKENDS["cuda"] = Backend(_cuda, "cuda", Nvrtc, _gpu_capabilities)


def of_lowering(ctx: Any, platform: str | None) -> Backend | None:
    """None if the program is to run elsewhere, or the platform has none."""
    return None if compat.is_for_export(ctx) else BACKENDS.get(platform or "")


def kind_of(ctx: Any, platform: str | None) -> str | None:
    """Whose form of a program a lowering makes. The tests run CUDA's on a CPU."""
    backend = of_lowering(ctx, platform)
    return backend.platform if backend else platform
