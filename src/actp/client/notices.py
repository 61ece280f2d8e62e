"""Puts actp's own words where an editor shows them. No I/O, threads or clock.

Editors hide an agent's stderr and fold its thoughts away, so for them a notice becomes a quoted
paragraph among the agent's messages. It is added here, at the last moment, so that neither the
agent nor the transcript has it. Any other client may be a script that keeps the answer, and its
messages pass unchanged.
"""

import re

import msgspec

from actp.client.text import one_line
from actp.wire import acp, lines, rpc
from actp.wire.jsontext import dig, text
from actp.wire.rpc import Message

BLIP_SECONDS = 2.0  # a shorter outage is not worth an interruption

_AFTER_LOGIN = "Then start a new thread."  # a running agent does not see a new key
_THOUGHT_MARK = f'"{acp.NOTICE_PREFIX}'.encode()
_CODE_OR_MARKUP = re.compile(r"(`[^`]+`)|[\\\[<*~&]|\b_|_\b")


class _Wait(msgspec.Struct):
    """A request in a session, which the editor waits for."""

    session: str
    is_prompt: bool


class Notices:
    """`server` names the server. The methods return whole lines for the editor."""

    def __init__(self, server: str) -> None:
        self.for_editor = False
        self.needs_new_bridge = False  # the link is lost, and the editor opens another session
        self._lost = False
        self._server = server
        self._initialized = False
        self._understood = False  # whether the editor shows `notice` updates
        self._sessions: set[str] = set()
        self._waits: dict[bytes, _Wait] = {}  # by the key of each request's id
        self._stops: dict[str, bool] = {}  # sessions with a Stop under way, and whether it is late
        self._told_of_outage: set[str] = set()
        self._told_to_log_in: set[str] = set()
        self._offline_since: float | None = None

    def client_sent(self, data: bytes) -> None:
        if self._initialized and not self.for_editor:
            return
        for message in filter(None, map(rpc.parse, lines.split(data))):
            if message.method == "initialize":
                self._initialized = True
                self.for_editor = acp.is_editor(message.params)
                self._understood = acp.shows_notices(message.params)
            elif self._lost:
                self.needs_new_bridge |= message.method in acp.SETUP_METHODS
            elif message.method and (session := text(message.params, "sessionId")):
                self._follow(message, session)

    def _follow(self, message: Message, session: str) -> None:
        if message.method == "session/close":
            self._sessions.discard(session)
        elif message.id is not None:
            self._sessions.add(session)
            is_prompt = message.method == "session/prompt"
            self._waits[rpc.id_key(message.id)] = _Wait(session, is_prompt)
        elif message.method == "session/cancel" and _Wait(session, True) in self._waits.values():
            self._stops.setdefault(session, False)

    def to_client(self, data: bytes) -> bytes:
        """`data`, with our notices in the editor's form."""
        if not self.for_editor or not (b'"id"' in data or _THOUGHT_MARK in data):
            return data
        shown = []
        for line in lines.split(data):
            message = rpc.parse(line)
            if message and not message.method:
                shown += self._before_reply(message)
            elif message and _THOUGHT_MARK in line:
                line = self._unfolded(message)
            shown.append(line)
        return lines.join(shown)

    def connection(self, online: bool, now: float) -> bytes:
        """Report this often, and before each `to_client`."""
        if online:
            return self._after_outage()
        if self._offline_since is None:
            self._offline_since = now
        if now - self._offline_since < BLIP_SECONDS:
            return b""
        waiting = {wait.session for wait in self._waits.values()}
        outage = self._tell(
            waiting - self._told_of_outage, f"Lost the connection to {self._server}. Reconnecting."
        )
        self._told_of_outage |= waiting
        stopped = {session for session, late in self._stops.items() if not late}
        self._stops = dict.fromkeys(self._stops, True)
        return outage + self._tell(
            stopped,
            f"Stop is waiting for the connection to {self._server}. "
            "Until then, the agent may still be working.",
        )

    def login_needed(self, advice: str) -> bytes:
        """Report this after `connection`. `advice` is "" unless the outage needs the user."""
        if not advice:
            self._told_to_log_in.clear()
            return b""
        untold = self._told_of_outage - self._told_to_log_in
        self._told_to_log_in |= untold
        return self._tell(untold, advice)

    def link_lost(self, reason: str) -> bytes:
        self._lost = True
        return self._tell(self._sessions, f"This thread is disconnected: {reason.rstrip('.')}.")

    def _after_outage(self) -> bytes:
        told = self._told_of_outage
        self._told_of_outage = set()
        self._offline_since = None
        return self._tell(told, f"Reconnected to {self._server}.")

    def _before_reply(self, reply: Message) -> list[bytes]:
        wait = self._waits.pop(rpc.id_key(reply.id or b""), None)
        if wait is None or not wait.is_prompt:
            return []
        stop_was_late = self._stops.pop(wait.session, False)
        error = reply.fields.get("error")
        if dig(error, "code") == rpc.LOGIN_NEEDED:  # Zed shows words of its own for this code
            return [self._notice(wait.session, f"{text(error, 'message')} {_AFTER_LOGIN}")]
        if not stop_was_late or reply.failed:
            return []
        if text(reply.fields.get("result"), "stopReason") == "cancelled":
            return [self._notice(wait.session, "The agent has now stopped.")]
        return [self._notice(wait.session, "The agent had finished before Stop reached it.")]

    def _unfolded(self, message: Message) -> bytes:
        """The server sends a notice as a thought, if the client has no better place for it."""
        update = message.params.get("update")
        words = text(update, "content", "text")
        is_thought = text(update, "sessionUpdate") == "agent_thought_chunk"
        if not (is_thought and words.startswith(acp.NOTICE_PREFIX)):
            return message.line
        session = text(message.params, "sessionId")
        return self._notice(session, words.removeprefix(acp.NOTICE_PREFIX))

    def _tell(self, sessions: set[str], words: str) -> bytes:
        if not (sessions and self.for_editor):
            return b""
        return lines.join([self._notice(session, words) for session in sorted(sessions)])

    def _notice(self, session: str, words: str) -> bytes:
        if self._understood:
            return acp.notice(session, one_line(words), understood=True)
        escaped = _CODE_OR_MARKUP.sub(lambda found: found[1] or f"\\{found[0]}", one_line(words))
        content = {"type": "text", "text": f"\n\n> **actp:** {escaped}\n\n"}
        return acp.update(session, "agent_message_chunk", content=content)
