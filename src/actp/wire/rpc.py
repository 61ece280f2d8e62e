"""JSON-RPC lines. A message stays bytes; only its envelope is read."""

import io
import re
from collections import deque
from collections.abc import Set
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal

import msgspec
from msgspec import Raw

from actp.wire import lines
from actp.wire.jsontext import (
    UNREADABLE,
    Members,
    decode_members,
    dig,
    encode,
    members,
    text,
    value,
)

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
CANCELLED = -32800
LOGIN_NEEDED = -32000  # the agent's alone: editors answer it by starting a login
NOT_FOUND = -32002
OUR_FAULT = "actp failed on this message; the server's log has the cause"

_ENVELOPE = frozenset(("jsonrpc", "id", "method", "params", "result", "error"))
_ANSWERS = frozenset(("result", "error"))
_decode_text = msgspec.json.Decoder(str).decode


class RpcError(Exception):
    """Refuses the message being handled. A request is answered with it."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data

    def body(self) -> Members:
        body = {"code": self.code, "message": str(self)}
        if self.data is not None:
            body["data"] = self.data
        return body


class Message(msgspec.Struct, gc=False, eq=False):
    """A request (id and method), a notification (method) or a response (id)."""

    line: bytes
    fields: Members
    id: bytes | None  # as JSON text
    method: str
    ambiguous: bool = False  # a parser that ignores letter case would read another envelope
    _params: Members | None = None

    @property
    def params(self) -> Members:
        """The parameters by name; empty if they are not an object."""
        if self._params is None:
            self._params = members(self.fields.get("params")) or {}
        return self._params

    @property
    def failed(self) -> bool:
        return "error" in self.fields and bytes(self.fields["error"]) != b"null"

    def changed(self, *, id: int | bytes | None = None, **fields: Any) -> bytes:
        """This message's line with some members replaced."""
        if id is not None:
            fields["id"] = Raw(id) if isinstance(id, bytes) else id
        return encode(self.fields | fields)

    def with_params(self, **changes: Any) -> "Message":
        """This message with some parameters replaced."""
        return parse(self.changed(params=self.params | changes)) or self


def parse(line: bytes) -> Message | None:
    """The message on `line`, or None if that is not JSON-RPC."""
    try:
        fields = decode_members(line)
        method = _decode_text(fields["method"]) if "method" in fields else ""
    except UNREADABLE:
        fields = members(line) or {}
        method = text(fields.get("method"))
    id = bytes(fields["id"]) if "id" in fields else None
    if not method and (id is None or "method" in fields or _ANSWERS.isdisjoint(fields)):
        return None
    ambiguous = not _ENVELOPE.issuperset(fields) and not _ENVELOPE.isdisjoint(
        map(str.casefold, fields.keys() - _ENVELOPE)
    )
    return Message(line, fields, id, method, ambiguous)


def id_key(id: bytes) -> bytes:
    """One spelling for each id, since the other end may write it back differently."""
    if id.isdigit():
        return id
    found = value(id)
    return encode(int(found) if isinstance(found, float) and found.is_integer() else found)


def own_id(id: Any) -> int:
    """The number in an id that we chose, or 0 if this cannot be one."""
    if type(id) is bytes and id.isdigit() and len(id) < 20:
        return int(id)
    found = value(id)
    return found if type(found) is int else 0


def _id(id: int | bytes) -> int | Raw:
    return id if isinstance(id, int) else Raw(id)


def request(id: int | str, method: str, params: Any) -> bytes:
    return encode({"jsonrpc": "2.0", "id": id, "method": method, "params": params})


def notification(method: str, params: Any) -> bytes:
    return encode({"jsonrpc": "2.0", "method": method, "params": params})


def result(id: int | bytes, body: Any) -> bytes:
    return encode({"jsonrpc": "2.0", "id": _id(id), "result": body})


def error(id: int | bytes, problem: RpcError) -> bytes:
    return encode({"jsonrpc": "2.0", "id": _id(id), "error": problem.body()})


# Streams of updates


class _Update(msgspec.Struct, gc=False, frozen=True):
    kind: str = msgspec.field(name="sessionUpdate", default="")


class _Params(msgspec.Struct, gc=False, frozen=True):
    session: str = msgspec.field(name="sessionId", default="")
    update: _Update = _Update()


class _Head(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    method: str = ""
    params: _Params = _Params()
    jsonrpc: str = ""
    id: Raw = Raw()
    result: Raw = Raw()
    error: Raw = Raw()


class _AnyUpdate(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    jsonrpc: Literal["2.0"]
    method: Literal["session/update"]
    params: Raw


_decode_head = msgspec.json.Decoder(_Head).decode
_decode_any_update = msgspec.json.Decoder(_AnyUpdate).decode
_address_of = attrgetter("method", "id", "params.session")
_kind_of = attrgetter("params.update.kind")


def _head(line: bytes) -> _Head:
    """The slow way, for a batch with some line that `_decode_head` refuses."""
    try:
        return _decode_head(line)
    except UNREADABLE:
        message = parse(line)
        if message is None or message.id is not None or message.ambiguous:
            return _Head()
        kind = text(dig(message.params, "update", "sessionUpdate"))
        return _Head(message.method, _Params(text(message.params, "sessionId"), _Update(kind)))


def clean(data: bytes) -> bytes:
    """Removes carriage returns. To JSON they are white space, but some readers end a line at one,
    and would find a message there that nobody checked."""
    return data.replace(b"\r\n", b"\n").replace(b"\r", b" ") if b"\r" in data else data


# A terminal's control strings, such as a title; its control sequences; and its other escapes.
_ESCAPE = rb"\x1b(?:[\]PX^_][^\x07\x1b]*+(?:\x07|\x1b\\)|\[[0-?]*+[ -/]*+[@-~]|[ -/]*+[0-~])"
_INVISIBLE = re.compile(rb"(?:%b|\xef\xbb\xbf|[\x01-\x1a\x1c- ])*+" % _ESCAPE)
_ERASED = re.compile(rb"[^{]*\x1b\[[012]?K")  # such as a spinner, and the escape that wipes it
_END_OF_JSON = re.compile(rb"[\x01-\x08\x1b]")  # it holds none of these
MAX_NOISE_BYTES = 4096  # at each end of a line


def without_terminal_noise(line: bytes) -> bytes:
    """What a terminal would show of the line's ends. Visible text stays, since a message that
    follows it may be one that a log only quotes."""
    erased = _ERASED.match(line, 0, MAX_NOISE_BYTES)
    invisible = _INVISIBLE.match(line, erased.end() if erased else 0, MAX_NOISE_BYTES)
    line = line[invisible.end() if invisible else 0 :]
    end = _END_OF_JSON.search(line, max(0, len(line) - MAX_NOISE_BYTES))
    return line[: end.start()] if end and _INVISIBLE.fullmatch(line, end.start()) else line


def only_updates(data: bytes) -> bool:
    """Whether every line is a `session/update` as it stands. Twice as fast as `by_session`."""
    if b"update" not in data or b"\r" in data:
        return False
    try:
        deque(map(_decode_any_update, io.BytesIO(data)), maxlen=0)
    except UNREADABLE:
        return False
    return True


def by_session(data: bytes) -> list[tuple[str, list[bytes], list[str]]]:
    """Groups lines as (session, lines, their kinds): consecutive `session/update`s of one session.

    Every other line has an empty session, and needs `parse`. No Python code runs for each update.
    """
    batch = lines.split(clean(data))
    if b"update" not in data and b"\\u00" not in data:  # an escape could spell that word
        return [("", batch, [])]
    try:
        heads = list(map(_decode_head, batch))
    except UNREADABLE:
        heads = list(map(_head, batch))
    groups: list[tuple[str, list[bytes], list[str]]] = []
    end = 0
    for (method, id, session), alike in groupby(heads, _address_of):
        kinds = list(map(_kind_of, alike))
        start = end
        end += len(kinds)
        if session and method == "session/update" and not id:
            groups.append((session, batch[start:end], kinds))
        elif groups and not groups[-1][0]:
            groups[-1][1].extend(batch[start:end])
        else:
            groups.append(("", batch[start:end], []))
    return groups


def scan(data: bytes, apart: Set[str] = frozenset()) -> list[tuple[str, str, list[bytes]]]:
    """As `by_session`, but gives (session, kind, lines), and updates of a kind in `apart` form
    groups of their own. The others' kind is empty."""
    groups = []
    for session, batch, kinds in by_session(data):
        if not apart or apart.isdisjoint(kinds):
            groups.append((session, "", batch))
            continue
        end = 0
        for kind, alike in groupby(kind if kind in apart else "" for kind in kinds):
            start = end
            end += len(list(alike))
            groups.append((session, kind, batch[start:end]))
    return groups


# Messages that cannot be carried

_SCALAR = rb'(?:"(?:[^"\\]|\\.)*"|[-+.\w]+)'
_MEMBER = rb'\s*"\w+"\s*:\s*%b\s*' % _SCALAR


def salvage(line: bytes) -> Message:
    """The envelope of a stub or of a malformed line, as far as its two ends show it."""
    edge = lines.STUB_EDGE_BYTES + 32
    head = re.match(rb"(?:\0\d+ )?\s*\{((?:%b,)*)" % _MEMBER, line[:edge])
    tail = re.search(rb"(?:,%b)+(?=\}\s*$)" % _MEMBER, line[-edge:])
    found = b'{%b"":0%b}' % (head[1] if head else b"", tail[0] if tail else b"")
    fields = members(found) or {}
    id = bytes(fields["id"]) if "id" in fields else None
    return Message(line, fields, id, text(fields.get("method")))


def why_unfit(line: bytes, limit: int) -> RpcError:
    """The error for a line that is too long or is not JSON-RPC."""
    stubbed = re.match(rb"\0(\d{1,18}) ", line)
    size = int(stubbed[1]) if stubbed else len(line)
    if size <= limit:
        return RpcError(PARSE_ERROR, "this line is not a JSON-RPC message; send one object a line")
    return RpcError(
        INVALID_REQUEST,
        f"a message of {size:,} bytes is over the limit of {round(limit / 2**20)} MiB and was not "
        "delivered; send less at once",
        {"size": size, "limit": limit},
    )
