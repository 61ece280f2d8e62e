"""The manual's links lead somewhere, and each package's map names its modules."""

import ast
import re
import runpy

import pytest
from markdown_it import MarkdownIt
from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCE = ROOT / "src/actp"
# In cli/, a module's name is its command's.
PACKAGES = sorted(path.parent for path in SOURCE.rglob("__init__.py") if path.parent.name != "cli")


def rendered(page):
    return MarkdownIt().enable("table").render(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"<h\d>(.*)</h\d>", rendered(page))
    return {re.sub(r"<.*?>|&\w+;|[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors(page):
    links = re.findall(r'<(?:a href|img src)="(?!\w+:)(.*?)"', rendered(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_command_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_commands.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run `make docs`"


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
def test_a_package_maps_its_modules(package):
    words = ast.get_docstring(ast.parse((package / "__init__.py").read_text(encoding="utf-8")))
    modules = {path.stem for path in package.glob("[!_]*.py")}
    modules |= {path.parent.name for path in package.glob("*/__init__.py")}
    assert modules - set(re.findall(r"\w+", words)) == set()
