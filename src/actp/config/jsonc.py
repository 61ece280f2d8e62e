"""Splices values into JSON with comments and trailing commas, and leaves all other text alone."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_INDENT = "  "
MAX_DEPTH = 100

_COMMENT = r"//[^\r\n]*|/\*[\s\S]*?\*/"
_STRING = r'"(?:[^"\\\r\n]|\\.)*+"'
_BLANK = re.compile(rf"(?:[ \t\r\n\ufeff]|{_COMMENT})*+")
_REST_OF_LINE = re.compile(rf"(?:[ \t]*(?:{_COMMENT}))*+(?:[ \t]*(?=[\r\n]))?")
_SCALAR = re.compile(rf"{_STRING}|[-+.\w]+")
_STRING_OR_COMMENT = re.compile(rf"{_STRING}|({_COMMENT})")
_LINE_END = re.compile(r"\r\n|\r|\n")
_INDENT = re.compile(r"[ \t]*")


class Mistake(ValueError):
    def __init__(self, text: str, at: int, problem: str) -> None:
        super().__init__(problem)
        self.line = len(_LINE_END.findall(text, 0, at)) + 1


@dataclass
class _Node:
    value: Any
    start: int
    end: int = 0
    members: dict[str, "_Node"] = field(default_factory=dict)
    key_start: int = 0  # where its name begins, if it is a member
    comma_end: int = 0  # where the comma after it ends, if there is one


def loads(text: str) -> Any:
    """Raises Mistake."""
    return _parse(text).value


def merged(text: str, changes: Mapping[str, Any]) -> str:
    """`text` with the values of `changes`. Objects are merged member by member. Raises Mistake."""
    line_end = _LINE_END.search(text)
    newline = line_end[0] if line_end else "\n"
    if _skip(text, 0) == len(text):
        ends_line = not text.lstrip("\ufeff") or text.endswith(("\r", "\n"))
        text += ("" if ends_line else newline) + "{}" + newline
    return _merge(text, [], changes, newline)


def _merge(text: str, path: list[str], changes: Mapping[str, Any], newline: str) -> str:
    for name, value in changes.items():
        root = _parse(text)
        holder = root
        for step in path:
            holder = holder.members[step]
        if not isinstance(holder.value, dict):
            what = f'"{path[-1]}"' if path else "the file"
            raise Mistake(text, holder.start, f"{what} must hold an object, in {{ }}")
        layout = _Layout(text, newline, root)
        old = holder.members.get(name)
        if old is None:
            text = layout.with_member(holder, name, value)
        elif isinstance(value, dict) and old.value is not None:
            text = _merge(text, [*path, name], value, newline)
        elif old.value != value:
            text = layout.with_value(old, value)
    return text


class _Layout:
    """Writes new text with the file's own indent and line ends."""

    def __init__(self, text: str, newline: str, root: _Node) -> None:
        self._text = text
        self._newline = newline
        indents = (self._indent_at(member.key_start) for member in root.members.values())
        self._step = next(filter(None, indents), DEFAULT_INDENT)

    def _indent_at(self, at: int) -> str:
        start = max(self._text.rfind("\n", 0, at), self._text.rfind("\r", 0, at)) + 1
        return self._text[start : _end_of(_INDENT, self._text, start)]

    def _spell(self, value: Any, indent: str) -> str:
        return json.dumps(value, indent=self._step).replace("\n", self._newline + indent)

    def with_value(self, old: _Node, value: Any) -> str:
        """Comments inside the old value move in front of the new one."""
        text = self._text
        indent = self._indent_at(old.key_start)
        comments = filter(None, _STRING_OR_COMMENT.findall(text, old.start, old.end))
        spelled = (self._newline + indent).join([*comments, self._spell(value, indent)])
        return text[: old.start] + spelled + text[old.end :]

    def with_member(self, holder: _Node, name: str, value: Any) -> str:
        """It goes after the last member, and after the comments on that member's line."""
        text = self._text
        outer = self._indent_at(holder.start)
        last = max(holder.members.values(), key=lambda member: member.start, default=None)
        indent = outer + self._step
        if last and _LINE_END.search(text, holder.start, last.key_start):
            indent = self._indent_at(last.key_start)
        after = (last.comma_end or last.end) if last else holder.start + 1
        at = _end_of(_REST_OF_LINE, text, after)
        member = f"{self._newline}{indent}{json.dumps(name)}: {self._spell(value, indent)}"
        if last and last.comma_end:
            member += ","
        if not _LINE_END.match(text, at):
            member += self._newline + outer
        separator = "," if last and not last.comma_end else ""
        return text[:after] + separator + text[after:at] + member + text[at:]


# Parsing


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _skip(text: str, at: int) -> int:
    return _end_of(_BLANK, text, at)


def _parse(text: str) -> _Node:
    root = _value(text, _skip(text, 0), 0)
    if (rest := _skip(text, root.end)) < len(text):
        raise Mistake(text, rest, "there is more text after the settings end")
    return root


def _value(text: str, at: int, depth: int) -> _Node:
    if depth > MAX_DEPTH:
        raise Mistake(text, at, "this is nested too deeply")
    if text.startswith(("{", "["), at):
        return _container(text, at, depth)
    end = _end_of(_SCALAR, text, at)
    try:
        return _Node(json.loads(text[at:end], strict=False), at, end)
    except ValueError:
        raise Mistake(text, at, "a JSON value was expected") from None


def _container(text: str, start: int, depth: int) -> _Node:
    is_object = text[start] == "{"
    closer = "}" if is_object else "]"
    node = _Node({} if is_object else [], start)
    at = _skip(text, start + 1)
    while not text.startswith(closer, at):
        if is_object:
            name, item = _member(text, at, depth + 1)
            node.members[name] = item
            node.value[name] = item.value
        else:
            item = _value(text, at, depth + 1)
            node.value.append(item.value)
        at = _skip(text, item.end)
        if text.startswith(",", at):
            item.comma_end = at + 1
            at = _skip(text, at + 1)
        elif not text.startswith(closer, at):
            raise Mistake(text, at, f"a comma or {closer} was expected")
    node.end = at + 1
    return node


def _member(text: str, at: int, depth: int) -> tuple[str, _Node]:
    if not text.startswith('"', at):
        raise Mistake(text, at, "a name in double quotes was expected")
    key = _value(text, at, depth)
    colon = _skip(text, key.end)
    if not text.startswith(":", colon):
        raise Mistake(text, colon, "a colon was expected")
    item = _value(text, _skip(text, colon + 1), depth)
    item.key_start = at
    return key.value, item
