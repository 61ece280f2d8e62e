"""The manual agrees with the code: its links, commands, settings, messages, classes and maps."""

import ast
import html
import re
import runpy

import msgspec
import pytest
from markdown_it import MarkdownIt
from support import ROOT

from actp.config import schema

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
TROUBLESHOOTING = "docs/troubleshooting.md"
SOURCE = ROOT / "src/actp"
# In cli/, a module's name is its command's.
PACKAGES = sorted(path.parent for path in SOURCE.rglob("__init__.py") if path.parent.name != "cli")


def rendered(page):
    return MarkdownIt().enable("table").render(page.read_text(encoding="utf-8"))


def code_in(markup):
    return list(map(html.unescape, re.findall(r"<code>(.*?)</code>", markup)))


@pytest.fixture(scope="module")
def source_nodes():
    trees = (ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py"))
    return [node for tree in trees for node in ast.walk(tree)]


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


def test_no_page_holds_a_merge_conflict():
    assert [page.name for page in PAGES if b"\n<<<<<<< " in page.read_bytes()] == []


def test_the_command_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_commands.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run `make docs`"


@pytest.mark.parametrize("kind", [schema.ServerSettings, schema.Agent, schema.Token])
def test_every_setting_is_described(kind):
    code = " ".join(code_in(rendered(ROOT / "docs/reference/settings.md")))
    keys = {field.name for field in msgspec.structs.fields(kind)}
    assert keys - set(re.findall(r"\w+", code)) == set()


def test_troubleshooting_quotes_real_messages(source_nodes):
    strings = "\n".join(str(node.value) for node in source_nodes if isinstance(node, ast.Constant))
    cells = re.findall(r"<tr>\n<td>(<code>[^<]*</code>)</td>", rendered(ROOT / TROUBLESHOOTING))
    pieces = [piece.strip() for quote in code_in("".join(cells)) for piece in quote.split("…")]
    assert len(cells) > 20
    assert [piece for piece in pieces if piece not in strings] == []


def test_the_architecture_names_real_classes(source_nodes):
    named = code_in(rendered(ROOT / "docs/internals/architecture.md"))
    classes = {node.name for node in source_nodes if isinstance(node, ast.ClassDef)}
    assert {name for name in named if re.fullmatch(r"([A-Z][a-z]+)+", name)} - classes == set()


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
def test_a_package_maps_its_modules(package):
    words = ast.get_docstring(ast.parse((package / "__init__.py").read_text(encoding="utf-8")))
    modules = {path.stem for path in package.glob("[!_]*.py")}
    modules |= {path.parent.name for path in package.glob("*/__init__.py")}
    assert modules - set(re.findall(r"\w+", words)) == set()
