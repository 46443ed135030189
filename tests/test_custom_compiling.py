"""Users' own kernels: the compilers, their errors and the cache."""

import concurrent.futures
import ctypes
import importlib.util
import os
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import emulated_compiler
from processes import finish, run_code, start
from test_custom import ESCAPE, soft
from test_custom_derivatives import EVERY_FUNCTION

from jaxops15 import elementwise
from jaxops15._core import native
from jaxops15._custom import backends, cache, compilers
from jaxops15._custom.definition import define
from jaxops15._custom.program import Program

needs_nvrtc = pytest.mark.skipif(
    sys.platform != "linux" and not importlib.util.find_spec("cuda"), reason="NVRTC needs Linux"
)


def program(source, arguments=("x",), order=0, float64=False, **options):
    options = {"preamble": "", "outputs": 1, "indexed": False, "name": "mine"} | options
    return Program(define(arguments, source, **options), order, float64)


def build(program, instruction_set="baseline"):
    return backends.build(program, "cpu", compilers.for_cpu(instruction_set))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("JAXOPS15_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Lists the arguments of each run of the compiler."""
    log, wrapper = tmp_path / "log", tmp_path / "logged compiler"
    log.touch()
    real = os.environ.get("CXX") or "c++"
    wrapper.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec {real} "$@"\n')
    wrapper.chmod(0o700)
    monkeypatch.setenv("CXX", f'"{wrapper}"')
    return lambda: log.read_text().splitlines()


def test_only_the_first_use_compiles(folder, compilations):
    f = elementwise(["x"], "return 41 * x;", name="my kernel's $name")
    jax.eval_shape(jax.grad(f), 1.0)
    assert compilations() == []
    assert (f(1.0), f(jnp.ones(3))[0], f(jnp.float16(1))) == (41, 41, 41)
    (command,) = compilations()
    assert "41 * x" not in command
    assert "my kernel" not in command


def test_processes_share_the_cache_and_a_warm_start_compiles_nothing(folder, compilations):
    source = 'import jaxops15; print(jaxops15.elementwise(["x"], "return 3 * x;")(2.0))'
    assert [*map(finish, [start("-c", source) for _ in range(2)])] == ["6.0\n"] * 2
    assert len([*folder.iterdir()]) == 1
    before = compilations()
    assert run_code(source) == "6.0\n"
    assert compilations() == before != []


def test_threads_may_fill_one_entry_at_once(folder):
    def fill(_):
        return cache.cached("key", lambda: bytes(1 << 20))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(fill, range(32))) == {bytes(1 << 20)}
    assert len([*folder.iterdir()]) == 1


def test_the_key_has_all_that_decides_the_code(folder, compilations, monkeypatch):
    build(program("return x;"))
    build(program("return x;", name="another"))
    assert len(compilations()) == 1
    build(program("return -x;"))
    build(program("return x;", float64=True))
    build(program("return x;", order=1))
    build(program("return x;"), native.INSTRUCTION_SETS[-1])
    monkeypatch.setattr(native.cpu, "version", "99")
    build(program("return x;"))
    os.utime(os.environ["CXX"].strip('"'), (0, 0))
    build(program("return x;"))
    assert len(compilations()) == 6 + (len(native.INSTRUCTION_SETS) > 1)


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda e: e[:100], lambda e: e[:-1] + b"?", lambda e: e + e]
)
def test_a_damaged_entry_is_made_again(damage, folder):
    code = bytes(range(200))
    cache.cached("key", lambda: code)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("key", lambda: code) == code
    assert cache.cached("key", pytest.fail) == code


def test_damage_does_not_reach_a_kernel_that_is_loaded(folder):
    f = elementwise(["x"], "return 43 * x;")
    assert f(1.0) == 43
    (entry,) = folder.iterdir()
    entry.write_bytes(b"")
    assert f(2.0) == 86


def test_the_cache_is_the_users_own(tmp_path, monkeypatch):
    monkeypatch.delenv("JAXOPS15_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache.folder().is_relative_to(tmp_path)
    assert cache.folder().stat().st_mode & 0o777 == 0o700


def test_an_unusable_cache_is_a_warning(folder):
    folder.touch()
    with pytest.warns(RuntimeWarning, match="Set JAXOPS15_CACHE_DIR"):
        assert elementwise(["x"], "return 47 * x;")(1.0) == 47
    folder.unlink()
    cache.cached("key", lambda: b"planted")
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users could put code there"):
        assert cache.cached("key", lambda: b"ours") == b"ours"


MISTAKES = [
    (
        "T y = x;\nreturn y * oops;",
        {},
        r"line 2 of the source:\n.*\n> +2 \| return y \* oops;\n.*oops",
    ),
    ("return f(x);", {"preamble": "\nT f(T x) { return x }"}, "line 2 of the preamble"),
    ("if (x > 0) return x;", {}, r"1 \| if \(x > 0\) return x;\n.*(return|non-void)"),
    ("return {x};", {"outputs": 2}, r"1 \| return \{x\};"),
    ("T y = 1;\nreturn atan2(x);", {}, r"> +2 \| return atan2"),
    ("return T(double(x) * 2);", {"order": 1}, r"(?s)its derivative.*double\(x\).*dual number"),
    ("return x;", {"preamble": "\n#include <absent.h>"}, r"(?s)line 2 of the preamble.*absent\.h"),
    ("return f(1);", {"preamble": "float f(float);"}, r"(?i)undefined|unresolved"),
]


@pytest.mark.parametrize("tool", ["system", pytest.param("NVRTC", marks=needs_nvrtc)])
@pytest.mark.parametrize(("source", "options", "message"), MISTAKES)
def test_a_compile_error_shows_the_users_line(source, options, message, tool):
    on = (
        ("cuda", compilers.Nvrtc(90)) if tool == "NVRTC" else ("cpu", compilers.for_cpu("baseline"))
    )
    with pytest.raises(ValueError, match=message) as caught:
        backends.build(program(source, **options), *on)
    assert str(caught.value).startswith("mine: ")
    assert len(str(caught.value).splitlines()) < 10


@pytest.mark.skipif(not shutil.which("clang++"), reason="clang++ is not installed")
def test_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    doublings = elementwise(["x"], "while (x < 100) x *= 2; return sqrt(x);")
    value, slope = jax.vmap(jax.value_and_grad(doublings))(jnp.array([1.0, 36.0]))
    np.testing.assert_allclose([value, slope], [[128**0.5, 12], [32**0.5, 1 / 6]], rtol=1e-6)
    with pytest.raises(ValueError, match=r"clang\+\+ cannot compile(?s:.*)1 \| return oops;"):
        elementwise(["x"], "return oops;")(1.0)


def test_a_qualified_function_gets_a_hint():
    with pytest.raises(ValueError, match="Call maths functions without std::"):
        elementwise(["x"], "return std::exp(x);")(1.0)


def test_a_missing_compiler(tmp_path, monkeypatch):
    f = elementwise(["x"], "return 53 * x;")
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(RuntimeError, match=r"CXX names 'absent\+\+'.* Install g\+\+"):
        f(1.0)
    monkeypatch.delenv("CXX")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        with pytest.raises(RuntimeError, match=r"PATH has none.* set CXX"):
            f(1.0)
    assert f(1.0) == 53


def test_a_platform_without_native_kernels(monkeypatch):
    def lower(platform):
        soft.trace(jnp.ones(3), 1.0).lower(lowering_platforms=(platform,))

    with pytest.raises(RuntimeError, match=r"soft is C\+\+ code.*platform_dependent"):
        lower("tpu")
    monkeypatch.delitem(backends.BACKENDS, "cuda", raising=False)
    monkeypatch.setattr(native, "CUDA_ABSENT_REASON", "the reason and the remedy")
    with pytest.raises(RuntimeError, match="soft cannot run on this GPU: the reason and the"):
        lower("cuda")


def test_missing_nvrtc(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(RuntimeError, match=r'pip install "jaxops15\[nvrtc\]"'):
        compilers.Nvrtc(90)


@needs_nvrtc
@pytest.mark.parametrize(
    ("capability", "kernel"),
    [
        (80, program("return half(x);", preamble="T half(T x) { return x * 0.5 + epsilon; }")),
        (90, program(ESCAPE, ["cx", "cy"], outputs=2, indexed=True, float64=True)),
        (90, program(EVERY_FUNCTION[1], EVERY_FUNCTION[0], order=2)),
    ],
)
def test_nvrtc_compiles_the_cuda_form(capability, kernel):
    cubin = compilers.Nvrtc(capability).compile(kernel.texts("cuda")[0])
    assert cubin.startswith(b"\x7fELF")
    assert f"sm_{capability}".encode() in cubin
    assert b"jaxops15_entry\0" in cubin
    assert (b"jaxops15_flat\0" in cubin) == kernel.flat


@needs_nvrtc
def test_the_host_and_nvrtc_lay_out_a_kernels_arguments_alike():
    members = {
        "FlatMap<Op>": ["uniform", "result", "size", "selection"],
        "StridedMap<Op, float>": ["result", "team", "parts", "walk", "selection", "other_results"],
    }
    places = [f"sizeof({kernel})" for kernel in members] + [
        f"__builtin_offsetof({kernel}, {member})"
        for kernel in members
        for member in members[kernel]
    ]
    table = f"using namespace jaxops::cuda; int64_t places[] = {{0x1234567, {', '.join(places)}}};"

    host = emulated_compiler()
    text = '#include "cuda/map_launch.h"\nusing Op = jaxops::cuda::Custom;\n'
    text += f"#pragma GCC visibility push(default)\n{table}"
    (address,) = host.load(host.compile(text), ["places"])
    expected = ctypes.string_at(address, 8 * (len(places) + 1))

    text = program("return x;").texts("cuda")[0] + "using Op = jaxops::custom::Functor<Source>;"
    assert expected in compilers.Nvrtc(90).compile(
        text + table.replace("int64_t p", "__device__ int64_t p")
    )
