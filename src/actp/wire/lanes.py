"""Which messages may pass one another on a slow link. No I/O.

A lane is a session with its subagents. Order is kept within a lane. A message whose lane is not
known has the lane None: it passes nothing, and nothing passes it.
"""

from typing import AnyStr

import msgspec
from msgspec import Raw

from actp.wire import acp, rpc
from actp.wire.jsontext import UNREADABLE, text

Lane = str | None

NO_SESSION = ""  # the lane of requests that concern no session, and of their answers
MAX_REMEMBERED = 1024  # in each table; what is forgotten only waits longer
MAX_NAME_BYTES = 256
_INDEPENDENT_METHODS = ("session/new", "session/list")
_SUBAGENT_UPDATE = "subagent_update"


class _Named(msgspec.Struct, gc=False):
    session: str = msgspec.field(name="sessionId", default="")


class _Request(msgspec.Struct, gc=False):
    id: Raw
    method: str
    params: _Named | None = None


_decode_request = msgspec.json.Decoder(_Request).decode


class Lanes:
    """For one end's outgoing messages."""

    def __init__(self) -> None:
        self._their_requests: dict[bytes, str] = {}  # the session of each, by its id
        self._our_requests: dict[bytes, str] = {}  # only those that have had to wait
        self._parents: dict[str, str] = {}

    def note_received(self, data: bytes) -> None:
        """Remembers the sessions of requests, as their answers will name none."""
        if b'"id"' not in data or b'"method"' not in data:
            return
        is_one_line = data.find(b"\n") == len(data) - 1  # it may be too long to copy
        for line in [data] if is_one_line else data.rsplit(b"\n", MAX_REMEMBERED):
            if b'"id"' in line and b'"method"' in line:
                try:
                    request = _decode_request(line)
                except UNREADABLE:
                    continue
                session = request.params.session if request.params else NO_SESSION
                _remember(self._their_requests, rpc.id_key(bytes(request.id)), session)

    def sort(self, data: bytes) -> list[tuple[Lane, int]]:
        """Each run of consecutive lines in one lane: the lane, and the number of lines."""
        runs: list[tuple[Lane, int]] = []
        for session, kind, batch in rpc.scan(data, {_SUBAGENT_UPDATE}):
            if not session:
                runs += [(self._lane_of(line), 1) for line in batch]
                continue
            lane = self._root(session)
            runs.append((lane, len(batch)))
            if kind:
                for line in batch:
                    _remember(self._parents, text(line, "params", "update", "sessionId"), lane)
        return runs

    def _root(self, session: str) -> str:
        return self._parents.get(session, session)

    def _lane_of(self, line: bytes) -> Lane:
        message = rpc.parse(line)
        if message is None:
            return None
        if not message.method:
            return self._lane_of_answer(message)
        if message.method == acp.CANCEL_REQUEST:
            key = rpc.id_key(bytes(message.params.get("requestId", b"null")))
            may_be_forgotten = len(self._our_requests) >= MAX_REMEMBERED
            return self._our_requests.get(key, None if may_be_forgotten else NO_SESSION)
        session = text(message.params.get("sessionId"))
        if not session and message.method not in _INDEPENDENT_METHODS:
            return None
        lane = self._root(session)
        if message.id is None or _remember(self._our_requests, rpc.id_key(message.id), lane):
            return lane
        return None

    def _lane_of_answer(self, answer: rpc.Message) -> Lane:
        asked_in = self._their_requests.get(rpc.id_key(answer.id or b""))
        made = text(answer.fields.get("result"), "sessionId")
        if asked_in is None or (made and asked_in not in (NO_SESSION, made)):
            return None  # unknown, or a fork's, which belongs to two sessions
        return self._root(made or asked_in)


def _remember(table: dict[AnyStr, str], key: AnyStr, session: str) -> bool:
    table.pop(key, None)
    if not key or max(len(key), len(session)) > MAX_NAME_BYTES:
        return False
    table[key] = session
    if len(table) > MAX_REMEMBERED:
        del table[next(iter(table))]
    return True
