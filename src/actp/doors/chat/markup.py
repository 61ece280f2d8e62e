"""Agents' text as HTML that can run nothing and load nothing."""

import json
import re
from collections.abc import ValuesView
from functools import cache
from typing import TYPE_CHECKING, Any

from actp import pages
from actp.acp.parts import label, without_escapes
from actp.acp.shapes import Json, string

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

PIECE_CHARACTERS = 4_000  # a long message is cut at the first paragraph's end past this
LONGEST_PIECE_CHARACTERS = 16_000  # or failing that, here
LONGEST_TABLE_CHARACTERS = 64_000  # a longer table goes on in another, under the same header
IMAGE_CHARACTERS = 2_000_000
DEEPEST_LEVEL = 40  # of JSON, whose indentation grows with the square of its depth

_STRETCH = rf"[^\n]{{1,{LONGEST_PIECE_CHARACTERS}}}"
_LINE = re.compile(rf"\n|{_STRETCH}+(?:\n|\Z)|{_STRETCH} |{_STRETCH}")  # a long one ends at a space
_FENCE = re.compile(r" {0,3}(`{3,80}(?=[^`]*$)|~{3,80})")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[ \t|:-]+$")  # the line under a header
_TASK = re.compile(r"\[([ xX])\] ")
_WEB_ADDRESS = re.compile(r"https?://[^\s/]", re.I)
# What could hide or reorder part of a command that someone is about to approve.
_INVISIBLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069]"
)


def show(macro: str, *arguments: object) -> str:
    """One of the macros in templates/parts.html."""
    try:
        return str(getattr(_macros(), macro)(*arguments))
    except RecursionError:
        return '<p class="notice warn small">This is nested too deeply to be shown.</p>'


@cache
def _macros() -> object:
    from markupsafe import Markup

    environment = pages.environment(__package__)
    environment.filters["markdown"] = lambda text: Markup(_markdown().render(text))
    environment.filters.update(revealed=revealed, readable=_readable, image=_image, label=label)
    environment.filters["plain"] = without_escapes
    environment.tests["web_address"] = _WEB_ADDRESS.match
    return environment.get_template("parts.html").module


@cache
def _markdown() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    def link(renderer: Any, tokens: Any, index: int, *rest: Any) -> Any:
        """Only a link to the web stays one: others would lead into this page, or start an app."""
        address = tokens[index].attrs["href"]
        outside = {"href": address, "target": "_blank", "rel": "noopener noreferrer"}
        tokens[index].attrs = outside if _WEB_ADDRESS.match(address) else {}
        return renderer.renderToken(tokens, index, *rest)

    def cell(renderer: Any, tokens: Any, index: int, *rest: Any) -> Any:
        """The content security policy allows no `style`."""
        if style := tokens[index].attrs.pop("style", ""):
            tokens[index].attrs["class"] = style.rpartition(":")[2]
        return renderer.renderToken(tokens, index, *rest)

    parser = MarkdownIt("js-default").disable("image")
    for name, rule in (("link_open", link), ("th_open", cell), ("td_open", cell)):
        parser.add_render_rule(name, rule)
    parser.core.ruler.push("tasks", _mark_tasks)
    return parser


def _mark_tasks(state: Any) -> None:
    """Turn `[ ]` and `[x]` at the start of a list item into a box."""
    from markdown_it.token import Token

    for item, inline in zip(state.tokens, state.tokens[2:], strict=False):
        task = item.type == "list_item_open" and inline.children and _TASK.match(inline.content)
        if task and inline.children[0].content.startswith(task[0]):
            item.attrs["class"] = "task"
            inline.children[0].content = inline.children[0].content.removeprefix(task[0])
            checked = "" if task[1] == " " else " checked"
            box = f'<input type="checkbox" disabled{checked}>'
            inline.children.insert(0, Token("html_inline", "", 0, content=box))


def revealed(text: str) -> str:
    """With invisible characters written as escapes."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _readable(item: object) -> str:
    """A string as it is, and other JSON indented. Raises RecursionError past DEEPEST_LEVEL."""
    level = [item]
    for _ in range(DEEPEST_LEVEL):
        held = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in held if isinstance(each, list | ValuesView) for inner in each]
    if level:
        raise RecursionError
    return item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, indent=2)


def _image(block: Json) -> str:
    """The address of an image that came inside its message; empty for any other block."""
    kind = block.get("mimeType")
    data = string(block.get("data"))
    usable = kind in ("image/png", "image/jpeg", "image/gif", "image/webp")
    return f"data:{kind};base64,{data}" if usable and 0 < len(data) <= IMAGE_CHARACTERS else ""


def pieces(text: str) -> list[str]:
    """Markdown in parts that can be rendered alone. As the text grows, only the last changes."""
    found = []
    piece = ""
    fence = ""
    header = ""  # of the table that the line is in
    previous = ""
    for line in _LINE.findall(text):
        if len(piece) >= PIECE_CHARACTERS:
            at_paragraph = not fence and piece.endswith("\n\n") and not line[0].isspace()
            longest = LONGEST_TABLE_CHARACTERS if header else LONGEST_PIECE_CHARACTERS
            if at_paragraph or len(piece) >= longest:
                found.append(piece)
                piece = fence + "\n" if fence else header
        piece += line
        if fence or line.isspace():
            header = ""
        elif not header and len(previous + line) < PIECE_CHARACTERS and _TABLE_RULE.match(line):
            header = previous + line
        previous = line
        if mark := _FENCE.match(line):
            closes = fence and mark[1].startswith(fence) and not line[mark.end() :].strip()
            if closes:
                fence = ""
            elif not fence:
                fence = mark[1]
    return [*found, piece]
