"""Change one thing in a valid YAML text, and leave its comments and layout as they are.

Lines are spliced, because ruamel indents everything anew and drops the next entry's comment with an
entry. Only where `{}`, `[]` or an anchor is in the way does ruamel write the text again.
"""

import functools
import io
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ruamel.yaml import YAML

Keys = Sequence[str | int]  # from the root to a value
_IN_FLOW = object()  # in place of the key of a value that is inside {} or []


def to_yaml(data: Any) -> str:
    text = io.StringIO()
    _yaml().dump(data, text)
    return text.getvalue()


def assigned(text: str, keys: Keys, value: object) -> str:
    """With the value at `keys` replaced or added, and sections on the way. None removes it."""
    key, node, rest = _find(text, keys)
    if spliced := _splice(text, key, node, rest, functools.reduce(_nest, reversed(rest), value)):
        return spliced

    def assign(data: Any) -> None:
        for step in keys[:-1]:
            if isinstance(step, str) and data.get(step) is None:
                data[step] = {}
            data = data[step]
        data[keys[-1]] = value
        if value is None:
            del data[keys[-1]]

    return _rewritten(text, assign)


def appended(text: str, keys: Keys, entry: object) -> str:
    """With one more entry in the list at `keys`."""
    _, entries, rest = _find(text, keys)
    if rest or entries.id != "sequence" or not entries.value:
        return assigned(text, keys, [entry])
    if entries.flow_style or entries.anchor:
        return _rewritten(text, lambda data: _at(data, keys).append(entry))
    lines = [line[2:] for line in to_yaml([entry]).splitlines()]
    return _inserted(text, _last_line(entries), entries.start_mark.column, lines)


def removed(text: str, keys: Keys, index: int) -> str:
    """Without that entry of the list at `keys`. Comments outside the entry stay."""
    _, entries, _ = _find(text, keys)
    if entries.flow_style or "&" in text:
        return _rewritten(text, lambda data: _at(data, keys).pop(index))
    lines, first = text.splitlines(keepends=True), entries.value[index].start_mark.line
    while not lines[first].lstrip().startswith("-"):
        first -= 1
    del lines[first : _last_line(entries.value[index]) + 1]
    return "".join(lines)


def _splice(text: str, key: Any, node: Any, rest: Keys, value: object) -> str | None:
    """Put `value` into `node`, the value of `key`, if that can be done in place."""
    lines = to_yaml(value).removesuffix("...\n").splitlines()
    nested = isinstance(value, dict | list)
    if node is None:
        return _inserted(text, len(text.splitlines()), 0, lines)
    if node.anchor or key is _IN_FLOW or value is None:
        return None
    if node.id == "mapping" and rest and not node.flow_style:
        return _inserted(text, _last_line(node), node.start_mark.column, lines)
    if key is None or (node.id != "scalar" and node.value):
        return None
    colon = text.index(":", key.end_mark.index) + 1
    before, after = text[:colon], text[node.end_mark.index if _written(node) else colon :]
    if not nested:
        return f"{before} {lines[0]}{after}" if len(lines) == 1 else None
    indent = key.start_mark.column + (0 if isinstance(value, list) else 2)
    return _inserted(before + after, key.end_mark.line, indent, lines)


def _find(text: str, keys: Keys) -> tuple[Any, Any, Keys]:
    """The last node on the way to `keys` that exists, its key's node, and the keys that remain."""
    key, node = None, YAML(typ="safe", pure=True).compose(text)
    for depth, step in enumerate(keys):
        children: dict[str | int, tuple[Any, Any]] = {}
        if node and node.id == "mapping":
            children = {pair[0].value: pair for pair in node.value}
        elif node and node.id == "sequence":
            children = {index: (None, child) for index, child in enumerate(node.value)}
        if step not in children:
            return key, node, keys[depth:]
        key, node = (_IN_FLOW if node.flow_style else children[step][0]), children[step][1]
    return key, node, ()


def _nest(value: object, key: str | int) -> object:
    return {key: value}


def _at(data: Any, keys: Keys) -> Any:
    return functools.reduce(operator.getitem, keys, data)


def _inserted(text: str, after: int, indent: int, added: list[str]) -> str:
    lines = text.splitlines(keepends=True)
    if lines and not lines[-1].endswith("\n"):
        lines[-1] += "\n"
    lines[after + 1 : after + 1] = [f"{' ' * indent}{line}\n" for line in added]
    return "".join(lines)


def _rewritten(text: str, change: Callable[[Any], object]) -> str:
    change(data := _yaml().load(text) or {})
    return to_yaml(data)


def _yaml() -> YAML:
    yaml = YAML()
    yaml.width, yaml.preserve_quotes = 2**20, True
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def _written(node: Any) -> bool:
    return bool(node.end_mark.index > node.start_mark.index)


def _last_line(node: Any) -> int:
    if node.id == "scalar" or node.flow_style:
        return int(node.end_mark.line - (node.end_mark.column == 0))
    parts = node.value if node.id == "sequence" else [part for pair in node.value for part in pair]
    return max(map(_last_line, filter(_written, parts)), default=node.start_mark.line)
