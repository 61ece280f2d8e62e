"""One session as one client sees it: its two channels, kept up to date with the transcript."""

import asyncio
import re
import time
from collections.abc import Callable
from functools import partial

from actp.acp.shapes import mapping
from actp.config.tokens import Token
from actp.core.records import Session
from actp.doors.ahp import folders, protocol
from actp.doors.ahp.chat import OWN_PREFIX, Chat
from actp.doors.ahp.reducer import ChatState
from actp.server.sessions import Sessions
from actp.wire import lines
from actp.wire.jsontext import Json, value

QUIET_SECONDS = 1.0  # after which an agent's words between turns count as a finished turn


def public_id(session: Session) -> str:
    """What follows the scheme in a session's URI."""
    return session.label or f"{OWN_PREFIX}{session.id}"


def find_by_public_id(sessions: Sessions, token: Token, id: str) -> Session | None:
    if number := re.fullmatch(OWN_PREFIX + "([1-9][0-9]{0,17})", id):
        session = sessions.by_id(token, int(number[1]))
        if session and not session.label:
            return session
    return sessions.by_label(token, id)


def describe(session: Session) -> Json:
    """What a session's state and its entry in the list have in common."""
    return {
        "provider": session.agent,
        "title": session.title,
        "workingDirectories": [folders.uri_of(path) for path in (session.cwd, *session.folders)],
        "_meta": {"actp/sessionId": session.client_session_id},
    }


class View:
    """`emit(channel, action)` gets each change to either channel."""

    def __init__(
        self, sessions: Sessions, session: Session, uri: str, emit: Callable[[str, Json], None]
    ) -> None:
        self.session = session
        self.uri = uri
        self.chat_uri = protocol.chat_uri(uri)
        self.users = 0  # requests and actions that are working with it
        self.gone = False  # removed, or no longer this token's
        self.watched = 0, 0  # the run, and the client's lost links, when it last asked to watch
        self.sent: set[str] = set()  # this client's turns, until they show
        self.cancelled: set[str] = set()  # and those that it cancelled, until they end
        state = ChatState(self.chat_uri, protocol.timestamp(session.created_at))
        truncated = sessions.is_truncated(session)
        self.chat = Chat(state, session.client_session_id, truncated, partial(emit, self.chat_uri))
        self.state: Json = describe(session) | {
            "status": protocol.IDLE,  # no action changes it; the chat's summary has the status
            "lifecycle": "ready",
            "activeClients": [],
            "chats": [dict(state.summary)],
            "defaultChat": self.chat_uri,
        }
        self._sessions = sessions
        self._emit = emit
        self._in_order = asyncio.Lock()
        self._key = 0
        self._grew_at = 0.0

    @property
    def active_turn(self) -> str:
        return str(mapping(self.chat.state.active).get("id", ""))

    def snapshot(self, channel: str) -> Json:
        return self.state if channel == self.uri else self.chat.state.snapshot()

    async def catch_up(self, drained: asyncio.Event) -> None:
        async with self._in_order:  # or a new turn could overtake the cancel before it
            while self.read():
                await asyncio.sleep(0)  # a long history must not keep the loop to itself
                await drained.wait()

    def read(self) -> bool:
        """Apply the next batch of the transcript. False if there was none."""
        self._key, data = self._sessions.read_transcript(self.session, self._key)
        for line in lines.split(data):
            self.chat.feed(mapping(value(line)))
        self.chat.flush(at_end=not data)
        if data:
            self._grew_at = time.monotonic()
        elif time.monotonic() - self._grew_at >= QUIET_SECONDS:
            self.end_unmarked_turn()
        self._sync_summary()
        return bool(data)

    def end_unmarked_turn(self) -> None:
        """End the turn that shows what the agent said between turns, which has no end mark."""
        chat = self.chat
        still_open = {question.id for question in self._sessions.questions(self.session)}
        working = self._sessions.is_working(self.session)
        if chat.unmarked and still_open.isdisjoint(chat.asked) and not working:
            chat.end()
        for number in sorted(chat.outlived.keys() & still_open):
            chat.ask(number, chat.outlived[number])
        chat.outlived.clear()
        self._sync_summary()

    def _sync_summary(self) -> None:
        if self.state["title"] != self.session.title:
            self.state["title"] = self.session.title
            self._emit(self.uri, {"type": "session/titleChanged", "title": self.session.title})
        shown = self.state["chats"][0]
        summary = self.chat.state.summary
        changes = {key: item for key, item in summary.items() if shown[key] != item}
        if changes:
            shown |= changes
            action = {"type": "session/chatUpdated", "chat": self.chat_uri, "changes": changes}
            self._emit(self.uri, action)
