"""NVIDIA's compiler, as a library."""

import json
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from jaxops15._jit.compilers import Rejected, include_folder

# Diagnostics 117 and 940 are about a missing return value.
_NVRTC_FLAGS = ["-std=c++20", "--fmad=false", "-default-device", "-device-int128"]
_NVRTC_FLAGS += ["--diag-error=117,940"]


class Nvrtc:
    """For GPUs of one compute capability, such as 90. Only loading needs a driver."""

    name = "NVRTC"

    def __init__(self, capability: int) -> None:
        try:
            from cuda.bindings import nvrtc

            version = _succeeded(nvrtc.nvrtcVersion())
        except (ImportError, RuntimeError) as error:
            raise RuntimeError(
                f"compiling your own code needs NVRTC on a GPU, but cannot load it ({error}). "
                'Run pip install "jaxops15[nvrtc]".'
            ) from None
        self._nvrtc, self._capability = nvrtc, capability
        self._flags = [*_NVRTC_FLAGS, f"-arch=sm_{capability}"]
        self.identity = [self.name, version, self._flags]

    def compile(self, text: str) -> bytes:
        return self._run(text)

    def included(self, text: str) -> list[str]:
        # Profiling several programs in one process can crash NVRTC 13.5.
        code = f"from {__name__} import Nvrtc; Nvrtc({self._capability})._print_included()"
        run = subprocess.run(
            [sys.executable, "-c", code],
            input=json.dumps(text),
            capture_output=True,
            text=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        if run.returncode:
            raise RuntimeError(f"NVRTC could not list a preamble's headers:\n{run.stderr}")
        if isinstance(found := json.loads(run.stdout.splitlines()[-1]), str):
            raise Rejected(found)
        return found

    def _print_included(self) -> None:
        try:
            print(json.dumps(self._profiled_headers(json.load(sys.stdin))))
        except Rejected as rejection:
            print(json.dumps(str(rejection)))

    def _profiled_headers(self, text: str) -> list[str]:
        """NVRTC has no option that lists headers, but its profile has an event for each."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            self._run(text, "--fdevice-syntax-only", f"--fdevice-time-trace={folder}/profile")
            events = json.loads(pathlib.Path(folder, "profile.json").read_bytes())["traceEvents"]
        return [e["args"]["detail"] for e in events if e.get("name") == "Processing Header File"]

    def _run(self, text: str, *options: str) -> bytes:
        """Returns the code."""
        nvrtc, headers = self._nvrtc, include_folder()
        flags = [*self._flags, *options, f"-I{headers}", f"-I{headers / 'custom/nvrtc'}"]
        (program,) = _succeeded(nvrtc.nvrtcCreateProgram(text.encode(), b"jaxops15", 0, [], []))

        def read(get_size: Any, get: Any) -> bytes:
            buffer = bytearray(*_succeeded(get_size(program)))
            _succeeded(get(program, buffer))
            return bytes(buffer)

        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [*map(os.fsencode, flags)])
            if status:
                log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
                raise Rejected(log.rstrip(b"\0").decode(errors="replace") or status.name)
            return read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def load(self, code: bytes, symbols: Sequence[str]) -> list[int]:
        from cuda.bindings import driver

        (version,) = _succeeded(driver.cuDriverGetVersion())
        if version < 13_000:
            raise RuntimeError(
                f"jaxops15 compiles your own code for CUDA 13, but the GPU's driver has CUDA "
                f"{version // 1000}.{version % 1000 // 10}. Upgrade the driver to 580 or later."
            )
        # Unlike a module, a library belongs to no context, so its kernels serve every GPU.
        _succeeded(driver.cuInit(0))
        (library,) = _succeeded(driver.cuLibraryLoadData(code, [], [], 0, [], [], 0))
        return [int(*_succeeded(driver.cuLibraryGetKernel(library, s.encode()))) for s in symbols]


def _succeeded(returned: Sequence[Any]) -> Sequence[Any]:
    """The results of a call to NVIDIA's bindings, which return a status first."""
    status, *results = returned
    if status:
        raise RuntimeError(f"CUDA answered {status.name}")
    return results
