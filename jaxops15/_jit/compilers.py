"""What a compiler is: it turns a text that includes our headers into code, and loads that."""

import functools
import hashlib
import pathlib
from collections.abc import Sequence
from typing import Any, Protocol

from jaxops15._core import native


class Rejected(Exception):
    """The compiler found fault with a text. The argument is its log."""


class Compiler(Protocol):
    identity: Any  # JSON for all that decides the code, besides the text and the headers.

    @property
    def name(self) -> str: ...

    def compile(self, text: str) -> bytes: ...

    def included(self, text: str) -> list[str]:
        """The paths of all the headers that compiling it reads."""

    def load(self, code: bytes, symbols: Sequence[str]) -> list[int]:
        """The handles of some functions in the code, which stays loaded for good."""


@functools.cache
def include_folder() -> pathlib.Path:
    """Our headers: those that were installed with the compiled modules, or else a checkout's."""
    installed = pathlib.Path(str(native.cpu.__file__)).with_name("include")
    for folder in (installed, pathlib.Path(__file__).parents[2] / "src"):
        if (folder / "custom/cpu.h").exists():
            return folder
    raise RuntimeError(f"jaxops15's headers are missing from {installed}. Reinstall it.")


@functools.cache
def headers_digest() -> str:
    files = sorted(p for p in include_folder().rglob("*") if p.is_file())
    return hashlib.sha256(b"".join(p.read_bytes() for p in files)).hexdigest()
