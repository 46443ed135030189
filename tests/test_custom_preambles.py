"""Users' own kernels: a preamble's constants and headers."""

import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import uses_nvrtc
from processes import run_code
from test_custom_compiling import compiler_named, needs_nvrtc, program, tools

from jaxops15 import elementwise
from jaxops15._custom import backends

pytestmark = pytest.mark.tooling

FACTORIAL = "T fact(T n) { T r = 1; for (T i = 2; i <= n; ++i) r *= i; return r; }"


def test_a_constant_may_come_from_a_loop(native):
    f = elementwise(["x"], "return x * F;", preamble=f"{FACTORIAL} const T F = fact(5);")
    if uses_nvrtc(native):
        with pytest.raises(ValueError, match="Make the functions that this calls constexpr"):
            f(1.0)
    else:
        np.testing.assert_array_equal(f(jnp.arange(19.0)), 120 * np.arange(19))


def test_every_kind_of_constant_loads():
    """In a process of its own, since a loop that never ends could not be interrupted."""
    preamble = f"""
        constexpr {FACTORIAL}
        T root(T a) {{ T r = 1; while (abs(r * r - a) > 1e-6) r = (r + a / r) / 2; return r; }}
        const T kTwo = root(4), kThree = int(kTwo + 1.5);
        constexpr T kSix = fact(3);
    """
    source = "static const T five = root(25); return x * x * round(kTwo * kThree * kSix * five);"
    output = run_code(
        f"""
        import jax, jaxops15
        f = jaxops15.elementwise(["x"], {source!r}, preamble={preamble!r})
        print(*jax.value_and_grad(f)(3.0))
        """
    )
    assert output == "1620.0 1080.0\n"


@needs_nvrtc
def test_a_gpu_takes_constants_that_are_known_while_compiling():
    def build(preamble):
        kernel = program("return x * F;", preamble=f"{preamble} const T F = fact(9);")
        return backends.build(kernel, *compiler_named("NVRTC"))

    assert struct.pack("f", 362880) in build(f"constexpr {FACTORIAL}")
    with pytest.raises(ValueError, match="Make the functions that this calls constexpr"):
        build(FACTORIAL)


def test_an_include_means_what_it_does_in_any_cpp_file(native, tmp_path):
    headers = {
        "sized.h": "typedef float Real; constexpr Real horner = SIZE;",
        "linked.h": "#include <cmath>\ninline int five() { return 5; }",
        "table.inc": "7, 11",
    }
    for name, text in headers.items():
        (tmp_path / name).write_text(text)
    preamble = f"""
        #ifdef ABSENT
        #  include <absent.h>
        #else
        #  define SIZE 3  // {{
        #  include \\
             "{tmp_path}/sized.h"
        #endif
        /*
        #include <absent.h>
        */
        constexpr char kBraces[] = {{'{{', "{{{{"[0]}};
        extern "C" {{
        #include "{tmp_path}/linked.h"
        }}
        constexpr int kTable[] = {{
        #include "{tmp_path}/table.inc"
        }};
    """
    f = elementwise(["x"], "return x * Real(horner) * five() * kTable[1];", preamble=preamble)
    assert jax.device_get(f(2.0)) == 330


@tools
def test_lines_keep_their_numbers_around_an_include(tool):
    preamble = "#if 0\n#include <absent.h>\n#else\n#include <cstdint>\n#endif\nT f() { oops; }"
    with pytest.raises(ValueError, match=r"line 6 of the preamble(?s:.*)oops"):
        backends.build(program("return x;", preamble=preamble), *compiler_named(tool))
