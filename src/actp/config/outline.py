"""Where each value of a valid YAML text is written, and what it parses to."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events

_CONTENT = (events.NodeEvent, events.CollectionEndEvent)
_NULLS = ("~", "null", "Null", "NULL")
_COLON = re.compile(r"(?:\s*:)?")


@dataclass
class Node:
    start: int
    end: int
    value: Any = None  # text, list or dict, with aliases and `<<` resolved; None if it is empty
    alias: str = ""  # the name in `*name`
    flow: bool = False  # it is written with [] or {}
    in_flow: bool = False
    key: "Node | None" = None
    children: list["Node"] = field(default_factory=list)

    def find(self, keys: Sequence[str | int]) -> tuple["Node", Sequence[str | int]]:
        """The last node on the way to `keys` that exists, and the keys that remain."""
        if keys and (child := self._child(keys[0])):
            return child.find(keys[1:])
        return self, keys

    def _child(self, key: str | int) -> "Node | None":
        by_key = {}
        for index, child in enumerate(self.children):
            by_key[child.key.value if child.key else index] = child
        merged = by_key.get("<<")
        if key in by_key or merged is None:
            return by_key.get(key)
        sources = merged.children if isinstance(merged.value, list) else [merged]
        for source in sources:
            if found := source._child(key):
                return found
        return None


def aliases(node: Node) -> Iterator[Node]:
    """Every alias at or below `node`, in the order of the text."""
    if node.alias:
        yield node
    for child in node.children:
        yield from aliases(child)


def outline(text: str) -> Node:
    """Raises YAMLError."""
    parsed = YAML(typ="safe", pure=True).parse(text)
    stream = (event for event in parsed if isinstance(event, _CONTENT))
    first = next(stream, None)
    return _Reader(text, stream).node(first) if first else Node(0, 0)


class _Reader:
    def __init__(self, text: str, stream: Iterator[Any]) -> None:
        self._text = text
        self._stream = stream
        self._anchors: dict[str, Node] = {}

    def node(self, event: Any) -> Node:
        node = Node(event.start_mark.index, event.end_mark.index)
        if isinstance(event, events.AliasEvent):
            node.alias = event.anchor
            target = self._anchors.get(event.anchor)
            # An alias whose anchor was removed gets a value that equals no real one.
            node.value = target.value if target else {node.end: ""}
            return node
        if isinstance(event, events.ScalarEvent):
            is_null = event.value in _NULLS and not event.style
            if event.value and not is_null:
                node.value = event.value
            node.end = node.start + len(self._text[node.start : node.end].rstrip())
        else:
            self._read_children(node, event)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _read_children(self, node: Node, opening: Any) -> None:
        node.flow = bool(opening.flow_style)
        parts = []
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            part = self.node(event)
            part.in_flow = node.flow
            parts.append(part)
        if isinstance(opening, events.SequenceStartEvent):
            node.children = parts
            node.value = [part.value for part in parts] or None
        else:
            node.children = parts[1::2]
            mapping = {}
            for key, child in zip(parts[::2], node.children, strict=True):
                child.key = key
                mapping[str(key.value)] = child.value
                if child.start == child.end and (colon := _COLON.match(self._text, key.end)):
                    child.start = child.end = colon.end()  # ruamel puts it at the next key
            node.value = _merged(mapping)
        node.end = event.end_mark.index if node.flow else parts[-1].end


def _merged(own: dict[str, Any]) -> dict[str, Any] | None:
    sources = own.pop("<<", None)
    if not isinstance(sources, list):
        sources = [sources]
    for source in sources:
        if isinstance(source, dict):
            own = source | own
    return own or None
