"""The Markdown's links lead somewhere, and its figures belong to rows of the benchmark."""

import importlib.util
import re
import shutil

import pytest
from processes import ROOT

from benchmarks import page as figures
from benchmarks.suite import all_cases

pytestmark = pytest.mark.tooling

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def prose(page):
    return re.sub(r"^ *```.*?```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path if path else page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_an_index_links_to_every_page_of_its_folder():
    for index in ROOT.glob("docs/**/README.md"):
        pages = {page.resolve() for page in index.parent.glob("*.md") if page != index}
        assert pages - {path for path, _ in links(index)} == set()


def test_the_figures_are_of_rows_that_the_benchmark_has(monkeypatch):
    with monkeypatch.context() as patch:  # Some rows exist only where their peer is installed.
        patch.setattr(shutil, "which", lambda name: name)
        patch.setattr(importlib.util, "find_spec", lambda name: name)
        names = {case.name for case in all_cases(gpu=False)}
    shown = figures.peers(ROOT / "docs/performance.md")
    assert shown
    assert shown.keys() - names == set()
