"""Importing, `info`, and what happens where a module is missing or does not fit."""

import re

import jax
import jax.numpy as jnp
import pytest
from processes import ROOT, run, run_code

import jaxops15
from jaxops15._core import lowering, native


def test_the_report():
    report = run("-m", "jaxops15", JAXOPS15_CPU_ISA="baseline")
    assert f"JAX {jax.__version__}" in report
    assert "cpu:  baseline (available: baseline" in report
    assert re.search("cuda: absent: .*(put nvcc on PATH|pip install)", report)


def test_the_fastest_instruction_set_is_the_default():
    report = run("-m", "jaxops15", JAXOPS15_CPU_ISA="")
    assert f"cpu:  {jaxops15.info().instruction_sets[-1]} " in report


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="JAXOPS15_CPU_ISA is 'mmx', but this processor runs base"):
        native.use_instruction_set("mmx")


def test_only_the_instruction_sets_that_were_built_are_offered(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "_library", lambda name: tmp_path / name)
    with pytest.raises(ImportError, match="Reinstall it without JAXOPS15_PORTABLE=OFF"):
        native._instruction_sets()
    fastest = native.INSTRUCTION_SETS[-1]
    (tmp_path / fastest).touch()
    assert native._instruction_sets() == (fastest,)


def test_importing_after_the_back_end_has_started():
    output = run_code("import jax; jax.devices(); import jaxops15; print(jaxops15.reciprocal(4))")
    assert output == "0.25\n"


def test_importing_does_not_start_the_back_end():
    output = run_code("""
        import jaxops15, jax
        jax.config.update("jax_num_cpu_devices", 3)
        print(jax.device_count(), jaxops15.reciprocal(4))
    """)
    assert output == "3 0.25\n"


@pytest.mark.parametrize(("version", "outdated"), [((0, 1), "JAX"), ((1, 9), "jaxops15")])
def test_a_jax_that_cannot_load_the_kernels_is_told_so_and_keeps_working(
    version, outdated, tmp_path
):
    header = tmp_path / "xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text(
        "#define XLA_FFI_API_MAJOR {}\n#define XLA_FFI_API_MINOR {}\n".format(*version)
    )
    source = """
        import sys, jax
        jax.ffi.include_dir = lambda: sys.argv[1]
        jax.ffi.register_ffi_target = None
        try:
            import jaxops15
        except ImportError as error:
            print(error)
        print(jax.numpy.add(1, 2))
    """
    assert re.fullmatch(
        rf"jaxops15 was built for XLA FFI.*Upgrade {outdated}.*\n3\n", run_code(source, tmp_path)
    )


def test_xla_itself_says_which_versions_are_too_old():
    source = """
        import ctypes, sys, types, jax
        from jaxops15._core import native

        class Metadata(ctypes.Structure):
            _fields_ = ("headers", ctypes.c_void_p * 3), ("version", ctypes.c_int * 2)
        class Extension(ctypes.Structure):
            _fields_ = ("header", ctypes.c_void_p * 3), ("metadata", ctypes.POINTER(Metadata))
        class Frame(ctypes.Structure):
            _fields_ = ("size", ctypes.c_size_t), ("extension", ctypes.POINTER(Extension))

        @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(Frame))
        def handler(frame):  # It only says which version it was built for.
            frame[0].extension[0].metadata[0].version = module.ffi_version

        stages = {"execute": jax.ffi.pycapsule(handler)}
        for minor in (0, 1):
            module = sys.modules[f"jaxops15._{minor}"] = types.ModuleType(f"jaxops15._{minor}")
            module.ffi_version, module.custom_handler = (0, minor), stages
            try:
                print(native._import(f"_{minor}").ffi_version)
            except ImportError as error:
                print(error)
        print(jax.numpy.add(1, 2))
    """
    refusal, *rest = run_code(source).splitlines()
    assert re.fullmatch(r"jaxops15 was built for XLA FFI 0\.0, .*Upgrade jaxops15.*", refusal)
    assert rest == ["(0, 1)", "3"]


def test_every_cuda_handler_has_an_initialize_stage_that_xla_takes():
    module = pytest.importorskip("jaxops15._cuda", reason="jaxops15 was built without CUDA")
    jax.devices("cpu")  # Until the back end has started, JAX would only note the handlers.
    for name, stages in native.handlers_of(module).items():
        assert set(stages) == {"initialize", "execute"}
        jax.ffi.register_ffi_target(f"never_called_{name}", stages, platform="cpu")


def test_a_gpu_without_the_cuda_module_gets_the_reference_and_one_warning(monkeypatch):
    def lowered(function):
        return jax.jit(function).trace(jnp.ones(3)).lower(lowering_platforms=("cuda",)).as_text()

    monkeypatch.setattr(native, "CUDA_ABSENT_REASON", None)
    assert "jaxops15_atanh_v1" in lowered(lambda x: jaxops15.atanh(x))

    monkeypatch.setattr(native, "CUDA_ABSENT_REASON", "the reason and the remedy")
    lowering._warn_of_reference.cache_clear()
    with pytest.warns(RuntimeWarning, match="the reason and the remedy") as caught:
        text = lowered(lambda x: jaxops15.reciprocal(jaxops15.atanh(x)))
    assert len(caught) == 1
    assert "custom_call" not in text


def test_one_private_name_is_imported_from_jax_and_only_when_it_is_needed():
    sources = "".join(path.read_text() for path in ROOT.glob("jaxops15/**/*.py"))
    assert re.findall(r".*\._src.*", sources) == ["    from jax._src.config import _check_vma"]
