"""The examples, and the code in the docstrings and the docs."""

import doctest
import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from example_runs import EXAMPLES, each_example
from processes import ROOT, run, run_together

import jaxops15

pytestmark = pytest.mark.docs


@each_example
@pytest.mark.tooling
@pytest.mark.halved
def test_example(example, tmp_path, monkeypatch, capsys):
    """`tools/check examples` runs them at their own sizes."""
    picture = tmp_path / "picture.png"
    monkeypatch.setattr("sys.argv", ["", *example.small.split(), "--picture", str(picture)])
    runpy.run_path(str(ROOT / example.path), run_name="__main__")
    example.assert_succeeded(capsys.readouterr().out, picture)


def test_every_example_is_run():
    paths = {f"examples/{path.name}" for path in ROOT.glob("examples/*.py")}
    assert paths == {"examples/distributed.py", *(example.path for example in EXAMPLES)}


def test_two_processes_match_one():
    def losses(output, processes):
        return [*map(float, re.findall(rf"loss ([\d.]+) on {processes} process", output))]

    together, _ = run_together(2, "examples/distributed.py")
    alone = losses(run("examples/distributed.py"), 1)
    assert len(alone) == 10
    assert alone[-1] < alone[0] / 2
    np.testing.assert_allclose(losses(together, 2), alone, rtol=1e-5)


@pytest.mark.parametrize("name", [name for name in jaxops15.__all__ if name.islower()])
def test_docstring(name):
    names = {"jax": jax, "jnp": jnp, "jaxops15": jaxops15}
    test = doctest.DocTestParser().get_doctest(
        getattr(jaxops15, name).__doc__, names, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted > 0
    assert failed == 0


PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/**/*.md")} - {ROOT / "docs/recipes.md"})]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if ">>>" in p.read_text()], ids=lambda p: str(p.relative_to(ROOT))
)
def test_page(page):
    text = page.read_text().replace("```", "\n")
    with jax.default_device(None):
        test = doctest.DocTestParser().get_doctest(text, {}, page.name, None, 0)
        assert doctest.DocTestRunner().run(test).failed == 0
