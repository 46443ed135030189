"""A pytest plugin that keeps the tests of some back ends' kernels, for a sanitizer to watch."""

import pytest
from plugins.cases import backend_of

from jaxops15._core import native

# Only the set that JAXOPS15_CPU_ISA names has been built.
native.INSTRUCTION_SETS = (native.instruction_set,)

# These go through the instruction sets themselves.
_MODULES = "test_rows_ordering", "test_rows_scans"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--only", help="back ends as tests/plugins/cases.py names them, with commas")


def _backend(item: pytest.Item) -> str | None:
    return backend_of(item) or (native.instruction_set if item.path.stem in _MODULES else None)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    wanted = config.getoption("only").split(",")
    others = {item for item in items if _backend(item) not in wanted}
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]
