"""JSON as JavaScript reads it, one level at a time, with the values left as text.

msgspec does the work. It refuses two things that agents and editors accept: half a surrogate pair
(Node writes one when it cuts a string) and deep nesting. A slower parser handles those.
"""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

import msgspec
from msgspec import Raw

Json = dict[str, Any]
Members = dict[str, Any]  # each value is Raw until someone replaces it

# Bounds the time spent on a text that the fast parser refuses.
MAX_DEEP_TOKENS = 50_000

UNREADABLE = (ValueError, RecursionError)
decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_TEXT = Raw, bytes
_SPACE = rb"[ \t\r\n]*"
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_KEY = b"%b(%b)%b:%b" % (_SPACE, _STRING, _SPACE, _SPACE)


def members(text: bytes | Raw | None) -> Members | None:
    """The members of a JSON object, or None if `text` is anything else."""
    if not text:
        return None
    try:
        return decode_members(text)
    except msgspec.ValidationError:
        return None
    except UNREADABLE:
        try:
            return _members_slowly(bytes(text))
        except (*UNREADABLE, StopIteration):
            return None


def value(item: Any) -> Any:
    """A member's Python value. One that is nested too deeply to build reads as None."""
    if not isinstance(item, _TEXT):
        return item
    try:
        return msgspec.json.decode(item)
    except UNREADABLE:
        import json

        try:
            return json.loads(bytes(item).decode(errors="replace"))
        except UNREADABLE:
            return None


def dig(item: Any, *path: str) -> Any:
    """The value at `path`, or None if some step is not an object that has that member."""
    for key in path:
        item = members(item) if isinstance(item, _TEXT) else item
        item = item.get(key) if isinstance(item, dict) else None
    return value(item)


def text(item: Any, *path: str) -> str:
    """The string at `path`, or the empty string. It can always be encoded, so it can be stored."""
    found = dig(item, *path) if path else value(item)
    if not isinstance(found, str):
        return ""
    return found if found.isascii() else found.encode(errors="replace").decode()


def elements(item: Any) -> list[Any]:
    """The elements of a JSON list, left as text where that can be done."""
    try:
        return msgspec.json.decode(item or b"[]", type=list[Raw])
    except UNREADABLE:
        return objects(item)


def object_at(item: Any, *path: str) -> Json:
    """The object at `path`, or an empty one."""
    found = dig(item, *path)
    return found if isinstance(found, dict) else {}


def objects(item: Any, *path: str) -> list[Json]:
    """The objects in the list at `path`."""
    found = dig(item, *path)
    return [entry for entry in found if isinstance(entry, dict)] if isinstance(found, list) else []


def encode(item: Any) -> bytes:
    try:
        return msgspec.json.encode(item)
    except UnicodeEncodeError:
        import json

        if isinstance(item, dict):
            return b"{%b}" % b",".join(encode(k) + b":" + encode(v) for k, v in item.items())
        if isinstance(item, list):
            return b"[%b]" % b",".join(map(encode, item))
        return json.dumps(item).encode()


def _refuse(name: str) -> NoReturn:
    raise ValueError(name)


def _members_slowly(data: bytes) -> Members:
    import json

    source = data.decode("latin-1")  # one character a byte, so that offsets hold for both
    scan = json.JSONDecoder(parse_int=len, parse_constant=_refuse).raw_decode
    found: Members = {}
    budget = iter(range(MAX_DEEP_TOKENS))
    at = 0
    next_key = re.compile(_SPACE + rb"\{" + _KEY)
    while key := next_key.match(data, at):
        next(budget)
        try:
            at = scan(source, key.end())[1]
        except RecursionError:
            at = _skip_deep(data, key.end(), scan, budget)
        found[json.loads(key[1].decode(errors="replace"))] = Raw(data[key.end() : at])
        next_key = re.compile(_SPACE + b"," + _KEY)
    if not found or data[at:].strip(b" \t\r\n") != b"}":
        raise ValueError("not a JSON object")
    return found


def _skip_deep(data: bytes, start: int, scan: Any, budget: Iterator[int]) -> int:
    """Where the value at `start` ends. Checks each container alone, its children made nulls."""
    open_parts: list[list[bytes]] = [[]]
    at = start
    for token in re.compile(_STRING + rb'|[\[\]{}"]').finditer(data, start):
        if next(budget, None) is None or token[0] == b'"':
            break
        if token[0] in b"[{":
            open_parts[-1].append(data[at : token.start()])
            open_parts.append([])
            at = token.start()
        elif token[0] in b"]}":
            scan(b"".join([*open_parts.pop(), data[at : token.end()]]).decode("latin-1"))
            at = token.end()
            if len(open_parts) == 1:
                return at
            open_parts[-1].append(b" null ")
    raise ValueError("unbalanced, or nested past the limit")
