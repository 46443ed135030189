"""Gets a user's kernel into a native module."""

import functools

from jaxops15._core import native
from jaxops15._custom.definition import DEFINITIONS
from jaxops15._custom.program import Program
from jaxops15._jit import cache, compilers
from jaxops15._jit.backends import BACKENDS, Backend, as_provider, cache_key

TARGET = native.target(native.CUSTOM)


def build(program: Program, platform: str, compiler: compilers.Compiler) -> bytes:
    texts = program.texts(platform)

    def headers(text: str) -> cache.Digests:
        if not program.includes:
            return {}
        # A name in quotes means a file in the current folder, as soon as there is one.
        paths = [*compiler.included(text), *filter(None, program.includes)]
        return cache.digests(p for p in paths if not p.startswith(f"{compilers.include_folder()}/"))

    def compile_first() -> tuple[bytes, cache.Digests]:
        for text in texts:
            try:
                before = headers(text)  # So an edit during compilation outdates the entry.
                return compiler.compile(text), before
            except compilers.Rejected as rejection:
                log = str(rejection)  # The last text is the plainest, and so is its log.
        raise ValueError(program.explain(compiler.name, log))

    return cache.cached(cache_key(texts, compiler), compile_first)


def add(backend: Backend, program: Program, capability: int) -> None:
    d, flat = program.definition, bool(capability) and program.flat
    key = d.digest, program.order, program.float64
    symbols = ["jaxops15_entry", *["jaxops15_flat"] * flat]
    handles = backend.handles(
        key, capability, lambda c: build(program, backend.platform, c), symbols
    )
    shape = len(d.arguments), d.outputs, d.indexed
    backend.module.add_custom_kernel(
        *key, capability, *shape, program.instructions, *[*handles, 0][:2]
    )


def _provide(
    backend: Backend, name: str, digest: str, order: int, float64: bool, capability: int
) -> None:
    if digest not in DEFINITIONS:
        raise ValueError(
            f"this process has not defined the kernel {name!r} (digest {digest[:12]}). Before "
            "running the program, call jaxops15.elementwise with the same arguments, source, "
            "preamble, outputs and indexed as when it was exported."
        )
    add(backend, Program(DEFINITIONS[digest], order, float64), capability)


def serve_saved_programs(backend: Backend) -> None:
    backend.module.set_custom_provider(as_provider(functools.partial(_provide, backend)))


for _backend in BACKENDS.values():
    serve_saved_programs(_backend)
