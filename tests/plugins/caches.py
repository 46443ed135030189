"""Keeps what the tests compile, which is most of their time.

XLA's programs and users' kernels go into pytest's cache, and so serve the next run too. Each entry
is named after all that it was made from, so none is ever stale. `--cache-clear` starts afresh.
"""

import gc
import hashlib
import importlib.util
import json
import os
import re
from unittest import mock

import jax
import pytest

from jaxops15._jit.compilers import headers_digest
from jaxops15._jit.cpu_compiler import SystemCompiler
from plugins.cases import function_of

# JAX keeps what it has traced and compiled, and everything slows down as that grows.
MOST_PROGRAMS = 400
# What a formula's or a user's kernel's text starts with: some macros, and one of our headers.
OPENING = re.compile(r'(?:#line.*\n)?((?:#define.*\n)*#include "custom/\w*(?:cpu|cuda)\.h"\n)')

programs = 0


def count_program(event, _seconds, **_):
    global programs
    programs += event.endswith("backend_compile_duration")


def pytest_configure(config):
    # The tests neither trust nor fill the user's own cache.
    os.environ["JAXOPS15_CACHE_DIR"] = str(config.cache.mkdir("kernels"))
    if not importlib.util.find_spec("jax_plugins"):  # With a GPU, this cache has not been tried.
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # One worker may read an entry that another is still writing. JAX then compiles it.
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")
    jax.monitoring.register_event_duration_secs_listener(count_program)


def pytest_collection_finish():
    """Tracing makes millions of objects that live on, among which a collection finds nothing."""
    gc.freeze()
    gc.set_threshold(200_000, 10, 100)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Only between functions, whose cases share programs."""
    global programs
    if programs > MOST_PROGRAMS and nextitem and function_of(nextitem) != function_of(item):
        jax.clear_caches()
        gc.collect()
        programs = 0


@pytest.fixture(autouse=True, scope="session")
def _precompile_headers(tmp_path_factory):
    """Reading its headers takes four fifths of the time that a formula takes to compile.

    A compiler that a test has chosen, and any other process, compiles as it does for users.
    """
    own, plainly = tmp_path_factory.getbasetemp(), SystemCompiler.compile
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    usual = os.environ.get("CXX")

    def precompiled(compiler, opening):
        key = json.dumps([opening, compiler.identity, headers_digest()])
        header = folder / f"{hashlib.sha256(key.encode()).hexdigest()}.h"
        if not header.with_suffix(".h.gch").exists():
            header.touch()  # The compiler looks for both files.
            draft = own / "draft.h"
            draft.write_text(opening)
            inputs = {"-xc++": "-xc++-header", "-": str(draft)}
            command = [inputs.get(word, word) for word in compiler._command]
            with mock.patch.object(compiler, "_command", command):
                compiler._run("", "-c", "-o", f"{draft}.gch")
            os.replace(f"{draft}.gch", f"{header}.gch")
        return header

    def compile(compiler, text):
        if os.environ.get("CXX") != usual or not (opening := OPENING.match(text)):
            return plainly(compiler, text)
        command = [*compiler._command, "-include", str(precompiled(compiler, opening[1]))]
        with mock.patch.object(compiler, "_command", command):
            return plainly(compiler, text)

    with mock.patch.object(SystemCompiler, "compile", compile):
        yield
