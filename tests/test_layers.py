"""No include or import points back up."""

import ast
import graphlib
import pathlib
import re
import tomllib

import pytest

pytestmark = pytest.mark.tooling

ROOT = pathlib.Path(__file__).parent.parent
# Each folder, and those below it that it may include.
BELOW = {
    "common": set(),
    "ops": {"common"},
    "problems": {"common", "ops"},
    "cpu": {"common", "ops", "problems"},
    "cuda": {"common", "ops", "problems"},
    "custom": {"common", "ops", "cpu", "cuda"},
}


def includes(folder):
    for path in (ROOT / "src" / folder).rglob("*.*"):
        for name in re.findall(r'#include "(.*)"', path.read_text()):
            yield str(path.relative_to(ROOT / "src")), name


@pytest.mark.parametrize("folder", BELOW)
def test_a_folder_includes_only_what_is_below_it(folder):
    found = {name.split("/")[0] for _, name in includes(folder)}
    assert folder in found
    assert found <= {folder, *BELOW[folder]}


@pytest.mark.parametrize(
    ("part", "others"),
    [
        ("ops/reducers", "ops/metrics"),
        ("cpu/pairs/traversals", "cpu/pairs/(formulas|reducers)"),
        ("cpu/pairs/formulas", "cpu/pairs/traversals"),
        ("cpu/rows", "cpu/(pairs|tree)"),
        ("cuda/pairs", "cuda/tensor"),
    ],
)
def test_the_parts_do_not_know_each_other(part, others):
    assert [pair for pair in includes(part) if re.match(others, pair[1])] == []


def imports():
    """Of each module of the package, including those that only a type checker sees."""
    found = {}
    for path in (ROOT / "jaxops15").rglob("*.py"):
        names = found.setdefault(".".join(path.relative_to(ROOT).with_suffix("").parts), set())
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
    return found


def test_imports_have_no_cycle_and_follow_the_order_of_the_folders():
    graphlib.TopologicalSorter(imports()).prepare()
    order = ["_core", "_jit", "_custom", "_rows", "_pairs", "_space", "_check"]
    for module, names in imports().items():
        if (folder := module.split(".")[1]) in order:
            used = {name.split(".")[1] for name in names if name.startswith("jaxops15.")}
            assert used.isdisjoint(order[order.index(folder) + 1 :]), module


def test_the_cuda_wheel_has_the_version_of_the_package():
    paths = "pyproject.toml", "packaging/cuda13/pyproject.toml"
    main, cuda = (tomllib.loads((ROOT / path).read_text())["project"] for path in paths)
    assert cuda["version"] == main["version"]
    assert cuda["dependencies"] == [f"jaxops15[nvrtc]=={main['version']}"]


def test_one_module_touches_what_jax_may_change():
    unstable = re.compile(r"jax\.(interpreters|_src|extend)")
    users = {module for module, names in imports().items() if any(map(unstable.match, names))}
    assert users == {"jaxops15._core.compat"}


def test_one_module_reads_the_bits_of_jax_s_arrays():
    """It guards against a fault of XLA's, which these functions of JAX share."""
    calls = re.compile(r"bitcast_convert_type\(|(jnp|lax)\.(signbit|copysign|frexp|nextafter)\(")
    paths = (ROOT / "jaxops15").rglob("*.py")
    assert [path.name for path in paths if calls.search(path.read_text())] == ["bits.py"]
