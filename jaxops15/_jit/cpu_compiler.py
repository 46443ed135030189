"""The system's C++ compiler."""

import ctypes
import importlib.util
import os
import pathlib
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from jaxops15._jit import cache
from jaxops15._jit.compilers import Rejected, include_folder

# The same as in CMakeLists.txt.
_INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mf16c"],
}

# No flag changes a value. With contraction off, a derivative takes the same steps as the value.
# Without errno and traps to preserve, the compiler can vectorise square roots and branches.
_CPU_FLAGS = [
    *("-std=c++20", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *("-fno-strict-aliasing", "-fno-exceptions", "-fvisibility=hidden", "-fPIC", "-shared"),
    *("-Werror=return-type", "-Wfatal-errors", "-fdiagnostics-color=never"),
    *["-Wl,--no-undefined"] * (sys.platform == "linux"),
]
# These decide which header a name means.
_SEARCH_PATHS = ["CPATH", "CPLUS_INCLUDE_PATH"]
# With -H, GCC and Clang print each header after a dot for each level of nesting.
_LISTED_HEADER = re.compile(r"^\.+ (.+)$", re.MULTILINE)
# A compiler that rejects this is at fault itself.
_PROBE = '#include "custom/cpu.h"\n'


def _from_pip() -> list[list[str]]:
    """Zig's Clang, if it is installed."""
    if (spec := importlib.util.find_spec("ziglang")) is None:
        return []
    folder = pathlib.Path(str(spec.origin)).parent
    # Left alone, it would use all of this processor's features, and first spend minutes building a
    # C++ library, of which we need only headers.
    return [
        [
            *(str(folder / "zig"), "c++", "-mcpu=baseline", "-g0", "-nostdlib++"),
            f"-I{folder / 'lib/libcxx/include'}",
            *("-D_LIBCPP_ABI_VERSION=1", "-D_LIBCPP_ABI_NAMESPACE=__1"),
            "-D_LIBCPP_HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE",
            "-D_LIBCPP_ASSERTION_SEMANTIC_DEFAULT=_LIBCPP_ASSERTION_SEMANTIC_IGNORE",
        ]
    ]


def _no_compiler(reason: str) -> RuntimeError:
    return RuntimeError(
        f"compiling your own code needs a C++20 compiler, but {reason}. Install g++ or clang++, "
        'run pip install "jaxops15[compiler]", or set CXX to the path of one.'
    )


def _stamps(command: Sequence[str]) -> list[tuple[int, int]]:
    """An upgrade changes the file. Asking for the version would cost a warm start a process."""
    programs = [os.stat(found) for found in map(shutil.which, command) if found]
    return [(status.st_size, status.st_mtime_ns) for status in programs]


def _execute(command: Sequence[str], text: str, *flags: str) -> str:
    """Returns the log."""
    try:
        run = subprocess.run(
            [*command, f"-I{include_folder()}", *flags],
            input=text,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},
        )
    except OSError as error:
        raise Rejected(str(error)) from None
    if run.returncode:
        raise Rejected(run.stderr)
    return run.stderr


def _fault_of(command: Sequence[str]) -> str | None:
    """Why a compiler cannot make a library of our headers alone, if it cannot."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            _execute(command, _PROBE, "-o", os.path.join(folder, "probe.so"))
        except Rejected as rejection:
            lines = str(rejection).strip().splitlines() or ["it failed in silence"]
            return next((line for line in lines if "error" in line), lines[0])
    return None


class SystemCompiler:
    """The one that CXX names, or else the first that works. `flags` come after the text.

    A compiler is put to the test only once it has rejected a text, so a good one costs no time.
    """

    def __init__(self, flags: Sequence[str]) -> None:
        chosen = shlex.split(os.environ.get("CXX", ""))
        names = [chosen] if chosen else [["c++"], ["g++"], ["clang++"], *_from_pip()]
        found = [[path, *rest] for first, *rest in names if (path := shutil.which(first))]
        if not found:
            raise _no_compiler(
                f"CXX names {chosen[0]!r}, which is no program" if chosen else "PATH has none"
            )
        commands = [[*command, *_CPU_FLAGS, "-xc++", "-", "-xnone", *flags] for command in found]
        self._command, *self._others = commands
        self._faults: list[str] = []
        self._is_proven = False
        paths = [os.environ.get(name) for name in _SEARCH_PATHS]
        # Together, the candidates decide which of them compiles.
        self.identity = [commands, [*map(_stamps, found)], paths]
        self.identity += [platform.machine(), platform.libc_ver()]

    @property
    def name(self) -> str:
        return pathlib.Path(self._command[0]).name

    def compile(self, text: str) -> bytes:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            library = pathlib.Path(folder, "kernel.so")
            log = self._run(text, "-o", str(library))
            if not library.exists():
                raise Rejected(log)
            return library.read_bytes()

    def included(self, text: str) -> list[str]:
        return _LISTED_HEADER.findall(self._run(text, "-M", "-H"))

    def _run(self, text: str, *flags: str) -> str:
        """Returns the log."""
        while True:
            try:
                return _execute(self._command, text, *flags)
            except Rejected:
                if self._is_proven or (fault := _fault_of(self._command)) is None:
                    self._is_proven = True
                    raise
            self._faults.append(f"{self._command[0]} does not work ({fault})")
            if not self._others:
                raise _no_compiler(", and ".join(self._faults))
            self._command = self._others.pop(0)

    def load(self, code: bytes, symbols: Sequence[str]) -> list[int]:
        # A private copy, since damage to a file that is mapped would crash the process. Either of
        # the two folders may be read-only, or forbid running code.
        for folder in (None, cache.folder):
            try:
                with cache.temporary_file(code, folder and folder(), "jaxops15-") as path:
                    library = ctypes.CDLL(str(path))
                return [ctypes.cast(library[s], ctypes.c_void_p).value or 0 for s in symbols]
            except OSError as error:
                failure = error
        raise RuntimeError(
            f"jaxops15 cannot load what {self.name} compiled: {failure}. Set CXX to a compiler for "
            "this machine, and TMPDIR to a folder that may hold programs."
        )


def for_cpu(instruction_set: str) -> SystemCompiler:
    return SystemCompiler(_INSTRUCTION_SETS[instruction_set])
