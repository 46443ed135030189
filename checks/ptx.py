"""A pytest plugin that runs the emulation's tests on nvcc's and NVRTC's PTX, under the interpreter.

It keeps only those tests and the interpreter's own, and ends with the kernels that none launched.
"""

import collections
import importlib

import pytest
from cuda.bindings import nvrtc

from jaxops15._core import native
from jaxops15._jit.nvrtc import Nvrtc

interpreter = importlib.import_module("jaxops15._cuda_interpreted")

# Only the set that JAXOPS15_CPU_ISA names has been built.
native.INSTRUCTION_SETS = (native.instruction_set,)

launches = collections.Counter()  # Of each kernel, in all processes.


class StopsAtPtx:
    """NVRTC's bindings, which give PTX when they are asked for machine code."""

    nvrtcGetCUBIN = staticmethod(nvrtc.nvrtcGetPTX)
    nvrtcGetCUBINSize = staticmethod(nvrtc.nvrtcGetPTXSize)

    def __getattr__(self, name):
        return getattr(nvrtc, name)


class NvrtcForInterpreter(Nvrtc):
    def __init__(self, capability):
        super().__init__(capability)
        self._nvrtc = StopsAtPtx()
        self._flags = [flag.replace("=sm_", "=compute_") for flag in self._flags]
        self.identity = [self.identity, "PTX"]

    def load(self, code, symbols):
        return [interpreter.load(code.rstrip(b"\0").decode(), symbol) for symbol in symbols]


def pytest_configure():
    conftest = importlib.import_module("conftest")
    conftest.simulator = conftest.Simulator(
        interpreter.__name__, NvrtcForInterpreter, interpreter.capability
    )


def _is_wanted(item):
    if item.path.stem == "test_cuda_emulation":  # Its faulty kernels have no PTX.
        return False
    return item.path.stem == "test_interpreter" or item.get_closest_marker("emulated")


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item)])
    items[:] = filter(_is_wanted, items)


def pytest_sessionfinish(session):
    launches.update(interpreter.count_launches())
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["launches"] = dict(launches)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    launches.update(getattr(node, "workeroutput", {}).get("launches", {}))


def pytest_unconfigure(config):
    if hasattr(config, "workeroutput") or not launches:
        return
    missed = sorted(kernel for kernel, count in launches.items() if not count)
    for kernel in missed:
        print("not reached:", kernel.replace("jaxops::", "").replace("cuda::", ""))
    reached = len(launches) - len(missed)
    print(f"{reached} of {len(launches)} kernels reached, in PTX for sm_{interpreter.capability}")
