"""Users' own kernels: the compilers, their errors and the cache."""

import concurrent.futures
import ctypes
import errno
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
from jaxops15._custom import backends
from jaxops15._custom.definition import define
from jaxops15._custom.program import Program
from jaxops15._jit import cache, compilers, cpu_compiler
from jaxops15._jit.backends import BACKENDS
from jaxops15._jit.nvrtc import Nvrtc

pytestmark = pytest.mark.tooling

needs_nvrtc = pytest.mark.skipif(
    sys.platform != "linux" and not importlib.util.find_spec("cuda"), reason="NVRTC needs Linux"
)
tools = pytest.mark.parametrize("tool", ["system", pytest.param("NVRTC", marks=needs_nvrtc)])


def compiler_named(tool):
    """With its platform."""
    if tool == "NVRTC":
        return "cuda", Nvrtc(90)
    return "cpu", cpu_compiler.for_cpu("baseline")


def entry(key, code):
    return cache.cached(key, lambda: (code, {}))


def program(source, arguments=("x",), order=0, float64=False, **options):
    options = {"preamble": "", "outputs": 1, "indexed": False, "name": "mine"} | options
    return Program(define(arguments, source, **options), order, float64)


def build(program, instruction_set="baseline"):
    return backends.build(program, "cpu", cpu_compiler.for_cpu(instruction_set))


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
        return entry("key", bytes(1 << 20))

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
    monkeypatch.setenv("CPATH", "elsewhere")
    build(program("return x;"))
    assert len(compilations()) == 7 + (len(native.INSTRUCTION_SETS) > 1)


@tools
def test_an_entry_follows_the_headers_that_were_included(tool, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my headers").mkdir()
    outer, inner = tmp_path / "my headers/outer.h", tmp_path / "my headers/inner β.h"
    outer.write_text('#define INNER "inner β.h"\n#include INNER')
    inner.write_text("")
    preamble = '#include "my headers/outer.h"\n#if __has_include("new.h")\n#include "new.h"\n#endif'
    platform, compiler = compiler_named(tool)
    runs = []  # Only the listing of headers is real here.
    monkeypatch.setattr(compiler, "compile", lambda _: runs.append(1) or bytes(runs))

    def compiled():
        return len(backends.build(program("return x;", preamble=preamble), platform, compiler))

    assert compiled() == 1
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "included", pytest.fail)
        assert compiled() == 1
    for count, header, text in [
        (2, inner, "// a"),
        (3, inner, "// b"),
        (4, tmp_path / "new.h", ""),
    ]:
        header.write_text(text)
        os.utime(header, (0, 0))
        assert compiled() == compiled() == count


def test_a_new_process_sees_an_edited_header(folder, tmp_path):
    source = """
        import jaxops15
        print(jaxops15.elementwise(["x"], "return K * x;", preamble="#include <k.h>")(1.0))
    """
    for k in (2.0, 3.0):
        (tmp_path / "k.h").write_text(f"#define K {k}")
        assert run_code(source, CPLUS_INCLUDE_PATH=str(tmp_path)) == f"{k}\n"


def test_a_full_cache_drops_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for key in "abc":
        entry(key, key.encode() * 1000)
        os.utime(max(folder.iterdir(), key=os.path.getmtime), (ord(key), ord(key)))
    (folder / "not ours.kernel").write_bytes(bytes(5000))
    assert cache.cached("a", pytest.fail)
    entry("d", b"d" * 1000)
    assert [cache.cached(key, pytest.fail)[:1] for key in "acd"] == [b"a", b"c", b"d"]
    assert entry("b", b"again") == b"again"
    assert (folder / "not ours.kernel").exists()


@pytest.mark.parametrize("busy", [False, True])
def test_a_file_system_where_an_open_file_cannot_vanish(busy, folder, tmp_path, monkeypatch):
    """NFS and FUSE rename it until it is closed, and some others refuse."""

    def unlink(path, *, dir_fd=None):
        if busy:
            raise OSError(errno.EBUSY, "busy")
        hidden = os.path.join(os.path.dirname(path), ".nfs0001")
        os.rename(path, hidden, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path))
        patch.setattr(os, "unlink", unlink)
        assert elementwise(["x"], f"return (61 + {busy:d}) * x;")(1.0) == 61 + busy


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda e: e[:100], lambda e: e[:-1] + b"?", lambda e: e + e]
)
def test_a_damaged_entry_is_made_again(damage, folder):
    code = bytes(range(200))
    entry("key", code)
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert entry("key", code) == code
    assert cache.cached("key", pytest.fail) == code


def test_damage_does_not_reach_a_kernel_that_is_loaded(folder):
    f = elementwise(["x"], "return 43 * x;")
    assert f(1.0) == 43
    (file,) = folder.iterdir()
    file.write_bytes(b"")
    assert f(2.0) == 86


def test_the_cache_is_the_users_own(tmp_path, monkeypatch):
    monkeypatch.delenv("JAXOPS15_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache.folder().is_relative_to(tmp_path)
    assert cache.folder().stat().st_mode & 0o777 == 0o700
    default = cache.folder()
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache.folder() == default
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    assert cache.folder() == tmp_path / "caches/jaxops15"


def test_no_home_directory_is_a_warning(monkeypatch):
    for name in ("JAXOPS15_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)  # As for a container's unlisted user.
    with pytest.warns(RuntimeWarning, match="no home directory.* Set JAXOPS15_CACHE_DIR"):
        assert elementwise(["x"], "return 59 * x;")(1.0) == 59


def test_an_unusable_cache_is_a_warning(folder):
    folder.touch()
    with pytest.warns(RuntimeWarning, match="Set JAXOPS15_CACHE_DIR"):
        assert elementwise(["x"], "return 47 * x;")(1.0) == 47
    folder.unlink()
    entry("key", b"planted")
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users could put code there"):
        assert entry("key", b"ours") == b"ours"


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


@tools
@pytest.mark.parametrize(("source", "options", "message"), MISTAKES)
def test_a_compile_error_shows_the_users_line(source, options, message, tool):
    with pytest.raises(ValueError, match=message) as caught:
        backends.build(program(source, **options), *compiler_named(tool))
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


@pytest.mark.skipif("avx2" not in native.INSTRUCTION_SETS, reason="it reads x86 assembly")
@pytest.mark.parametrize("order", [0, 1])
def test_a_source_without_loops_is_vectorised(order, tmp_path):
    kernel = program("T s = pow(b / a, 6); return c * s * erf(s - 1);", ["a", "b", "c"], order)
    cpu_compiler.for_cpu("avx2")._run(
        kernel.texts("cpu")[0], "-S", "-o", str(tmp_path / "k.s"), "-w"
    )
    assembly = (tmp_path / "k.s").read_text()
    assert "vdivps" in assembly
    assert "erff" not in assembly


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


def test_a_compiler_that_lacks_cxx20_gives_way_to_the_next(folder, tmp_path, monkeypatch):
    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} >> '{tmp_path}/runs'\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def runs_for(source):
        (tmp_path / "runs").write_text("")
        assert backends.build(program(source), "cpu", cpu_compiler.for_cpu("baseline"))
        return (tmp_path / "runs").read_text().split()

    real = f"PATH='{os.environ['PATH']}' exec {os.environ.get('CXX') or 'c++'} \"$@\""
    monkeypatch.setenv("CXX", "")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(cpu_compiler, "_from_pip", list)
    install("c++", "echo 'error: unrecognized command line option -std=c++20' >&2; exit 1")
    install("g++", "echo 'xcode-select: note: No developer tools were found' >&2; exit 1")
    with pytest.raises(RuntimeError, match=r"unrecognized command.*No developer.*\[compiler\]"):
        runs_for("return x;")

    monkeypatch.setattr(cpu_compiler, "_from_pip", lambda: [[str(tmp_path / "zig")]])
    install("zig", real)
    assert runs_for("return x;")[-1] == "zig"
    assert runs_for("return x;") == []

    install("c++", real)
    (tmp_path / "runs").write_text("")
    with pytest.raises(compilers.Rejected, match="nonsense"):
        cpu_compiler.for_cpu("baseline").compile("nonsense")
    assert set((tmp_path / "runs").read_text().split()) == {"c++"}


def test_a_platform_without_native_kernels(monkeypatch):
    def lower(platform):
        soft.trace(jnp.ones(3), 1.0).lower(lowering_platforms=(platform,))

    with pytest.raises(RuntimeError, match=r"soft is C\+\+ code.*platform_dependent"):
        lower("tpu")
    monkeypatch.delitem(BACKENDS, "cuda", raising=False)
    monkeypatch.setattr(native, "CUDA_ABSENT_REASON", "the reason and the remedy")
    with pytest.raises(RuntimeError, match="soft cannot run on this GPU: the reason and the"):
        lower("cuda")


def test_missing_nvrtc(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(RuntimeError, match=r'pip install "jaxops15\[nvrtc\]"'):
        Nvrtc(90)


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
    cubin = Nvrtc(capability).compile(kernel.texts("cuda")[0])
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
    text = '#include "cuda/map/launch.h"\nusing Op = jaxops::cuda::Custom;\n'
    text += f"#pragma GCC visibility push(default)\n{table}"
    (address,) = host.load(host.compile(text), ["places"])
    expected = ctypes.string_at(address, 8 * (len(places) + 1))

    text = program("return x;").texts("cuda")[0] + "using Op = jaxops::custom::Functor<Source>;"
    assert expected in Nvrtc(90).compile(text + table.replace("int64_t p", "__device__ int64_t p"))
