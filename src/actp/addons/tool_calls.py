"""Picks tool calls' titles and outcomes out of an agent's updates, for the audit log."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from actp.acp.parts import FINAL_STATUSES
from actp.wire.jsontext import UNREADABLE, dig, text

MAX_OPEN_CALLS = 10_000
TITLE_CHARACTERS = 2000


class ToolCall(NamedTuple):
    id: str
    title: str
    status: str  # `started`, or a final one


class _Update(msgspec.Struct, rename="camel"):
    tool_call_id: str = ""
    title: str | None = None
    status: str | None = None


class _Params(msgspec.Struct):
    update: _Update


class _Notification(msgspec.Struct):
    params: _Params


_decode = msgspec.json.Decoder(_Notification).decode


def _read(line: bytes) -> _Update:
    try:
        return _decode(line).params.update
    except UNREADABLE:  # such as half a surrogate pair in its output
        update = dig(line, "params", "update")
        return _Update(text(update, "toolCallId"), text(update, "title"), text(update, "status"))


class ToolCalls:
    """A call is reported when it gets a title, so that one which never ends is on record too."""

    def __init__(self) -> None:
        self._titles: dict[tuple[int, str], str] = {}  # of open calls, by session and id

    def news(self, session: int, updates: Iterable[bytes]) -> list[ToolCall]:
        found: dict[str, ToolCall] = {}
        for update in map(_read, updates):
            id = update.tool_call_id[:TITLE_CHARACTERS]
            known = self._titles.pop((session, id), "")
            title = (update.title or known)[:TITLE_CHARACTERS]
            if update.status and update.status in FINAL_STATUSES:
                found[id] = ToolCall(id, title, update.status)
            elif title:
                self._titles[session, id] = title
                if title != known:
                    found[id] = ToolCall(id, title, "started")
        while len(self._titles) > MAX_OPEN_CALLS:
            del self._titles[next(iter(self._titles))]
        return list(found.values())
