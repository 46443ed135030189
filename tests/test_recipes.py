"""Runs each recipe of docs/recipes.md in its own process, since libraries change JAX's state."""

import importlib.util
import re

import pytest
from processes import ROOT, run_code

pytestmark = pytest.mark.docs

START, *RECIPES = re.split("^## ", (ROOT / "docs/recipes.md").read_text(), flags=re.MULTILINE)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda text: text.partition("\n")[0].split()[-1])
@pytest.mark.halved
def test_recipe(recipe):
    for library in "jax_md", "flax":
        if library in recipe and not importlib.util.find_spec(library):
            pytest.skip(f"{library} is no dependency of the tests")
    source = """
        import doctest, sys, warnings
        warnings.filterwarnings("error", "jaxops15")
        test = doctest.DocTestParser().get_doctest(sys.argv[1], {}, "recipe", None, 0)
        print(*doctest.DocTestRunner().run(test))
    """
    output = run_code(source, (START + recipe).replace("```", "\n"))
    assert output == f"0 {(START + recipe).count('>>>')}\n", output
