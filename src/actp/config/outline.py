"""Where each value of a valid YAML text is written, and what it means."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events

_CONTENT = (events.NodeEvent, events.CollectionEndEvent)
_NOTHING = ("~", "null", "Null", "NULL")
_COLON = re.compile(r"(?:\s*:)?")


@dataclass
class Node:
    start: int
    end: int
    meaning: Any = None  # text, list or dict, with aliases and `<<` resolved; None if it is empty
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
        named = {c.key.meaning if c.key else index: c for index, c in enumerate(self.children)}
        if key in named or not (merged := named.get("<<")):
            return named.get(key)
        sources = merged.children if isinstance(merged.meaning, list) else [merged]
        return next(filter(None, (source._child(key) for source in sources)), None)


def aliases(node: Node) -> Iterator[Node]:
    """In the order of the text."""
    if node.alias:
        yield node
    for child in node.children:
        yield from aliases(child)


def outline(text: str) -> Node:
    """Raises YAMLError."""
    stream = (e for e in YAML(typ="safe", pure=True).parse(text) if isinstance(e, _CONTENT))
    first = next(stream, None)
    return _Reader(text, stream).node(first) if first else Node(0, 0)


class _Reader:
    def __init__(self, text: str, stream: Iterator[Any]) -> None:
        self._text, self._stream = text, stream
        self._anchors: dict[str, Node] = {}

    def node(self, event: Any) -> Node:
        node = Node(event.start_mark.index, event.end_mark.index)
        if isinstance(event, events.AliasEvent):
            # An alias whose anchor has gone means what nothing else does.
            target = self._anchors.get(event.anchor)
            node.alias, node.meaning = event.anchor, target.meaning if target else {node.end: ""}
            return node
        if isinstance(event, events.ScalarEvent):
            node.meaning = (
                None if event.value in _NOTHING and not event.style else event.value or None
            )
            node.end = node.start + len(self._text[node.start : node.end].rstrip())
        else:
            self._fill(node, event)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _fill(self, node: Node, opening: Any) -> None:
        node.flow, parts = bool(opening.flow_style), []
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            parts.append(part := self.node(event))
            part.in_flow = node.flow
        if isinstance(opening, events.SequenceStartEvent):
            node.children, node.meaning = parts, [part.meaning for part in parts] or None
        else:
            node.children = parts[1::2]
            for key, value in zip(parts[::2], node.children, strict=True):
                value.key = key
                if value.start == value.end and (colon := _COLON.match(self._text, key.end)):
                    value.start = value.end = colon.end()  # ruamel puts it at the next key
            node.meaning = _merged({str(c.key and c.key.meaning): c.meaning for c in node.children})
        node.end = event.end_mark.index if node.flow else parts[-1].end


def _merged(own: dict[str, Any]) -> dict[str, Any] | None:
    sources = own.pop("<<", None)
    for source in sources if isinstance(sources, list) else [sources]:
        own = source | own if isinstance(source, dict) else own
    return own or None
