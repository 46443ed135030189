"""Runs each row of docs/equivalents.md. test_examples.py runs the page's blocks of code."""

import doctest
import functools
import re

import ase.neighborlist
import jax
import numpy as np
import pytest
import scipy.spatial
import scipy.special
import scipy.stats
from processes import ROOT

pytestmark = pytest.mark.docs

PAGE = (ROOT / "docs" / "equivalents.md").read_text()
LIBRARIES = "PyTorch", "SciPy", "KeOps", "ASE", "Graphs and point clouds", "libnd4j"


def rows(section):
    """Theirs, ours and the result, from every row of a section's tables."""
    text = re.search(rf"^## {section}\n(.*?)(?=^## |\Z)", PAGE, re.DOTALL | re.MULTILINE)[1]
    lines = [line for line in text.splitlines() if re.match(r"\| (?!Call \|)", line)]
    cells = [re.fullmatch(r"\| (.*) \| `([^`]*)` \| `([^`]*)` \| .* \|", line) for line in lines]
    assert cells
    assert all(cells)
    return [pytest.param(row[1].strip("`"), row[2], row[3], id=row[2]) for row in cells]


@functools.cache
def names():
    defined = {}
    for example in doctest.DocTestParser().get_examples(PAGE.split("```")[1]):
        exec(example.source, defined)
    return defined


def arrays(convert):
    return {name: convert(np.array(names()[name])) for name in ("x", "y", "v", "points")}


def assert_gives(actual, expected):
    if isinstance(expected, tuple):
        for a, e in zip(actual, expected, strict=True):
            assert_gives(a, e)
    elif isinstance(expected, str):
        assert actual == expected
    else:  # The page shows four digits.
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(np.asarray(actual).astype(float), expected, rtol=5e-4)


@pytest.mark.parametrize(
    ("theirs", "ours", "result"), [row for name in LIBRARIES for row in rows(name)]
)
@pytest.mark.halved
def test_here(theirs, ours, result):
    with jax.default_device(None):
        assert_gives(eval(ours, names()), eval(result))


@pytest.mark.arithmetic
@pytest.mark.parametrize(("theirs", "ours", "result"), rows("SciPy"))
def test_in_scipy(theirs, ours, result):
    modules = {"scipy": scipy, "distance": scipy.spatial.distance}
    assert_gives(eval(theirs, modules | arrays(np.asarray)), eval(result))


@pytest.mark.arithmetic
def test_in_pytorch():
    torch = pytest.importorskip("torch", reason="PyTorch is no dependency of the tests")
    modules = {"torch": torch, "F": torch.nn.functional}
    for theirs, _, result in (row.values for row in rows("PyTorch")):
        assert_gives(eval(theirs, modules | arrays(torch.from_numpy)), eval(result))


@pytest.mark.arithmetic
@pytest.mark.parametrize(("theirs", "ours", "result"), rows("ASE"))
def test_in_ase(theirs, ours, result):
    atoms = ase.Atoms("H2", arrays(np.asarray)["x"], cell=[6, 6, 9], pbc=True)
    given = {"atoms": atoms, "neighbor_list": ase.neighborlist.neighbor_list}
    assert_gives(eval(theirs, given), eval(result))


@pytest.mark.arithmetic
@pytest.mark.filterwarnings("ignore")
def test_in_keops():
    keops = pytest.importorskip("pykeops.numpy", reason="KeOps is no dependency of the tests")
    for theirs, _, result in (row.values for row in rows("KeOps")):
        assert_gives(eval(theirs, vars(keops) | arrays(np.asarray)), eval(result))
