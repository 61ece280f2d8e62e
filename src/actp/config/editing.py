"""Change one thing in a valid YAML text, and leave its comments and layout as they are.

The text is spliced, because ruamel indents everything anew and drops comments near a change. Each
result is parsed again. If anything but the intended value differs, the edit raises ActpError.
"""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from actp.config.outline import Node, aliases, outline
from actp.errors import ActpError

Keys = Sequence[str | int]  # from the root to a value
_COMMA = re.compile(r"((?:\s|#[^\n]*\n)*), *")  # after an entry in [] or {}, and what is before it
_DASH = re.compile(r"^ *-\s", re.MULTILINE)
_COMMENT = re.compile(r"(?<!\S)#[^\r\n]*")
_NO_WRAP_COLUMNS = 2**20


def assigned(text: str, keys: Keys, value: object) -> str:
    """Set the value at `keys`, adding any missing sections. None removes the key."""
    *section, key = keys
    if value is None:
        return removed(text, section, key)
    return _edited(text, keys, lambda _: _parsed(value), lambda text: _put(text, keys, value))


def appended(text: str, keys: Keys, entry: object) -> str:
    """Add an entry to the end of the list at `keys`."""

    def splice(text: str) -> str:
        entries, missing_keys = outline(text).find(keys)
        if missing_keys:
            return _put(text, keys, [entry])
        return _extended(text, entries, [entry])

    return _edited(text, keys, lambda old: [*(old or []), _parsed(entry)], splice)


def removed(text: str, keys: Keys, *entries: str | int) -> str:
    """Remove `entries`, given in the text's order, from the list or section at `keys`.

    An entry's comments stay, closed by a line that says so: they must not head the next entry.
    """

    def without(old: Any) -> object:
        new = old.copy()
        for entry in reversed(entries):
            del new[entry]
        return new or None

    def splice(text: str) -> str:
        root = outline(text)
        for entry in reversed(entries):  # last first, so that earlier offsets stay valid
            node, missing_keys = root.find([*keys, entry])
            if not missing_keys:
                text = _cut(text, node)
        return text

    return _edited(text, keys, without, splice)


def newline_of(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def _edited(
    text: str, keys: Keys, change: Callable[[Any], object], splice: Callable[[str], str]
) -> str:
    root = outline(text)
    wanted = _changed(root.value, keys, change)
    # An alias may hide the place, or repeat it elsewhere. Try expanding none, each one, then all.
    names = list(dict.fromkeys(node.alias for node in aliases(root)))
    each_alone = [[name] for name in names]
    for chosen in [[], *each_alone, names]:
        with suppress(YAMLError):
            draft = splice(_expand_aliases(text, root, chosen))
            if outline(draft).value == wanted:
                return draft
    place = ".".join(key for key in keys if isinstance(key, str))
    raise ActpError(
        f"nothing was changed: actp cannot edit `{place}` as it is written. Do so by hand."
    )


def _expand_aliases(text: str, root: Node, names: list[str]) -> str:
    for node in reversed(list(aliases(root))):
        if node.alias in names:
            text = text[: node.start] + _inline(node.value) + text[node.end :]
    return text


def _changed(data: Any, keys: Keys, change: Callable[[Any], object]) -> object:
    if not keys:
        return change(data)
    new: Any = data.copy() if data else {}
    old = new.get(keys[0]) if isinstance(new, dict) else new[keys[0]]
    new[keys[0]] = _changed(old, keys[1:], change)
    return new


def _put(text: str, keys: Keys, value: object) -> str:
    node, missing_keys = outline(text).find(keys)
    if not missing_keys:
        return _replaced(text, node, _inline(value))
    for key in reversed(missing_keys):
        value = {key: value}
    return _extended(text, node, value)


def _replaced(text: str, node: Node, replacement: str) -> str:
    space = " " if replacement else ""
    return text[: node.start].rstrip(" ") + space + replacement + text[node.end :]


def _extended(text: str, node: Node, more: object) -> str:
    """Add the entries of `more` to the end of a list or section, which may be empty."""
    if node.children and node.flow:
        end = node.children[-1].end
        return f"{text[:end]}, {_inline(more)[1:-1]}{text[end:]}"
    if node.children:
        indent = _column(text, _entry_start(text, node.children[0]))
        return _inserted(text, node.end, indent, more)
    if node.flow and "#" in text[node.start : node.end]:
        return text[: node.end - 1] + _inline(more)[1:-1] + text[node.end - 1 :]
    if node.in_flow:
        return _replaced(text, node, _inline(more))
    if node.key is None:
        text = text[: node.start] + text[node.end :]
        return _inserted(text, len(text), 0, more)
    indent = _column(text, node.key.start) + 2
    return _inserted(_replaced(text, node, ""), node.key.end, indent, more)


def _cut(text: str, node: Node) -> str:
    start = _entry_start(text, node)
    before = text[:start]
    line_start = start - _column(text, start)
    starts_line = not before[line_start:].strip()
    if starts_line:
        before = text[:line_start] + _removal_note(text, node, start) + text[line_start:start]
    if node.in_flow and (comma := _COMMA.match(text, node.end)):
        return before + comma[1] + text[comma.end() :]
    if node.in_flow:
        return re.sub(r", *\Z", "", before) + text[node.end :]
    if not starts_line:  # the first key of an entry, after its dash
        return before + text[node.end :]
    return before.rstrip(" ") + text[_next_line(text, node.end) :]


def _removal_note(text: str, node: Node, start: int) -> str:
    """The lines that take the place of an entry with comments above it or inside it."""
    indent = _column(text, start)
    line_above = text[: start - indent].removesuffix("\n").rpartition("\n")[2]
    has_heading = re.match(rf" {{0,{indent}}}#", line_above)
    inner = [] if node.in_flow else _comments(text, node, start)
    if not (has_heading or inner):
        return ""
    name = node.key.value if node.key else node.value
    if isinstance(name, dict):
        name = name.get("name") or name.get("id")
    what = f"The entry {name}" if isinstance(name, str) and name.isprintable() else "An entry"
    newline = newline_of(text)
    lines = [*inner, f"# ({what} was here, and has been removed.)"]
    return "".join(" " * indent + line + newline for line in lines) + newline


def _comments(text: str, node: Node, start: int) -> list[str]:
    """Those on an entry's lines. A # inside a scalar starts none."""
    gaps = []
    for scalar in _scalars(node):
        gaps.append(text[start : scalar.start])
        start = scalar.end
    gaps.append(text[start : _next_line(text, node.end)])
    return [comment for gap in gaps for comment in _COMMENT.findall(gap)]


def _scalars(node: Node) -> Iterator[Node]:
    if node.key:
        yield node.key
    if not (node.children or node.flow):
        yield node
    for child in node.children:
        yield from _scalars(child)


def _inserted(text: str, after: int, indent: int, data: object) -> str:
    """Insert `data` on new lines, below the line that holds the offset `after`."""
    newline = newline_of(text)
    place = _next_line(text, after)
    margin = 2 if isinstance(data, list) else 0
    lines = [" " * indent + line[margin:] for line in _dumped(data, flow=False).split("\n")]
    if text[:place] and text[place - 1] != "\n":
        lines.insert(0, "")
    return text[:place] + newline.join(lines) + newline + text[place:]


def _entry_start(text: str, node: Node) -> int:
    """The offset of the entry's key, or of its dash."""
    if node.key or node.in_flow:
        return (node.key or node).start
    return max((dash.end() - 2 for dash in _DASH.finditer(text, 0, node.start)), default=0)


def _column(text: str, position: int) -> int:
    return position - text.rfind("\n", 0, position) - 1


def _next_line(text: str, position: int) -> int:
    return text.find("\n", position) + 1 or len(text)


def _parsed(value: object) -> Any:
    return outline(_inline(value)).value


def _inline(value: object) -> str:
    return _dumped({"_": value}, flow=True).removeprefix("{_: ")[:-1]


def _dumped(data: object, *, flow: bool) -> str:
    yaml = YAML()
    yaml.width = _NO_WRAP_COLUMNS
    yaml.default_flow_style = flow
    yaml.representer.ignore_aliases = lambda _: True
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    yaml.dump(data, text)
    return text.getvalue().removesuffix("\n")
