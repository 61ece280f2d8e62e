"""One session on one socket: reads the link, tells the page, and does what the page asks."""

import asyncio
from typing import Self

from actp.acp.conversation import mapping, string
from actp.config.tokens import Token
from actp.core.records import Session
from actp.doors.chat import asking, links
from actp.doors.chat.log import Log
from actp.doors.chat.markup import show
from actp.doors.chat.overview import describe
from actp.errors import ActpError, Refused
from actp.server.attachment import Attachment
from actp.server.context import Context
from actp.server.sessions import QueuedPrompt
from actp.wire import acp, lines, rpc
from actp.wire.jsontext import Json, dig, encode, text, value

JOINED = "joined"  # the id of the answer that follows the replay
NOT_ARRIVED = "The connection dropped before your prompt arrived. Send it again."
LABEL_CHARACTERS = 32
NOT_SHARED = (
    "This session is open over ACP v2 or the harness route, and cannot be shared. "
    "This is its history so far; answer and prompt in its own client."
)


def _require(server: Context, token: Token, session: Session | None) -> Session:
    if session is None or not server.sessions.is_visible(token, session):
        raise Refused(404, "unknown_session", "This session was removed, or is not yours.")
    return session


class Follower:
    """`open` attaches a link, and `close` detaches it.

    `sending` labels a prompt that the page sent on an older socket, and heard no more of. That
    socket can deliver nothing from here on, so the page can be told for sure whether it arrived.
    """

    @classmethod
    async def open(cls, server: Context, token: Token, agent: str, name: str, sending: str) -> Self:
        """Raises Refused."""
        session = _require(server, token, server.sessions.by_name(token, agent, name))
        attachment = await links.attach(server, token, session)
        try:
            _require(server, token, session)  # it may have been removed meanwhile
        except Refused:
            server.hub.leave(attachment.link)
            raise
        return cls(server, token, session, attachment, sending)

    def __init__(
        self, server: Context, token: Token, session: Session, attachment: Attachment, sending: str
    ) -> None:
        self.stirred = asyncio.Event()
        self._server = server
        self._sessions = server.sessions
        self._token = token
        self._session = session
        self._attachment = attachment
        self._link = attachment.link
        self._channel = server.hub.channel(self._link)
        self._stale = self._channel.queued - self._channel.acked  # lines that the replay repeats
        self._log = Log(session.name)
        self._in_log = asyncio.Lock()  # it is rendered in a thread
        self._asked: dict[int, asking.Asked] = {}
        self._joined = self._wants_earlier = False
        self._once: Json = {}
        self._failure = ""  # of the latest prompt
        self._sending = sending
        self._arrived = any(prompt.label == sending for prompt in self._held())
        self._shared = self._sessions.subscribe(self._link, session, JOINED)
        self._reading = asyncio.create_task(self._read())

    async def close(self) -> None:
        self._reading.cancel()
        self._attachment.close()
        # A cancelled task keeps us in a cycle, which waits for a rare full collection.
        self._log = Log(self._session.name)

    # From the link

    async def _read(self) -> None:
        try:
            async for data in self._attachment:
                async with self._in_log:
                    replies = [self._take(line) for line in lines.split(data) if line]
                await self._send(*filter(None, replies))
                self.stirred.set()
        finally:
            self.stirred.set()

    def _take(self, line: bytes) -> bytes | None:
        """Gives the reply to a request that no person can answer here."""
        message, stale = mapping(value(line)), self._stale > 0
        self._stale -= stale
        id, method, params = message.get("id"), message.get("method"), message.get("params")
        if "error" in message and not method:
            self._failure = text(message, "error", "message")
        elif stale:
            pass
        elif not method:
            self._joined |= id == JOINED
        elif method == acp.CANCEL_REQUEST:
            self._asked.pop(dig(params, "requestId"), None)
        elif not isinstance(id, int):
            if method == acp.TURN_MARK:
                self._arrived |= dig(params, "label") == self._sending
            self._log.feed(message)
        elif method in asking.METHODS:
            if question := self._sessions.question_behind(id):
                self._asked[id] = asking.Asked(id, str(question), method, mapping(params))
        else:
            return acp.unanswered(encode(id), method)
        return None

    # To the page

    async def picture(self) -> Json:
        """What the page should show. Raises Refused when that is over."""
        if self._reading.done():
            self._reading.result()
            code, reason = self._attachment.ended or ("", "")
            replaced = code == "replaced"
            raise Refused(410, code, "This session is open in another tab." if replaced else reason)
        if not self._joined:
            return {}
        async with self._in_log:
            asked = list(self._asked.values())
            log, forms = await asyncio.to_thread(self._render, self._log, asked)
        session = _require(self._server, self._token, self._session)
        if self._sending:
            self._once |= {"sent": True} if self._arrived else {"refused": NOT_ARRIVED}
            self._sending = ""
        self._report_failure()
        facts, held = describe(self._server, self._token, session), self._held()
        queued = [prompt.blocks[0]["text"] for prompt in held]
        reason = "" if self._shared else NOT_SHARED
        once, self._once = self._once, {}
        return {
            "heading": show("heading", facts),
            "tail": [*forms, ("status", show("status", facts, queued, self._log.empty, reason))],
            "composer": {
                "shown": self._shared,
                "working": self._sessions.is_working(session) or bool(held),
                "open": not self._has_prompt(),
            },
            "once": once | log,
        }

    def _report_failure(self) -> None:
        """A prompt that failed before it began has no turn to show the reason, or to keep it."""
        reason, self._failure = self._failure, ""
        if reason and not any(turn.error == reason for turn in self._log.conversation.turns[-2:]):
            self._once |= {"error": reason, "unsent": True}

    def _render(self, log: Log, asked: list[asking.Asked]) -> tuple[Json, list[tuple[str, str]]]:
        news = log.news()
        if self._wants_earlier:
            self._wants_earlier, earlier = False, log.earlier()
            news |= earlier | {"rows": earlier["rows"] + news.get("rows", [])}
        return news, [(each.key, each.html(log.conversation)) for each in asked]

    def _held(self) -> list[QueuedPrompt]:
        queued = self._sessions.queued_prompts(self._session)
        return [prompt for prompt in queued if prompt.link == self._link.id]

    def _has_prompt(self) -> bool:
        return self._sessions.owns_turn(self._link, self._session) or bool(self._held())

    # From the page

    async def act(self, action: Json) -> None:
        try:
            match action.get("do"):
                case "earlier":
                    self._wants_earlier = True
                case "prompt" if self._shared:
                    await self._prompt(string(action.get("text")), text(action, "label"))
                case "answer":
                    await self._answer(action)
                case "cancel" if self._shared:
                    await self._cancel()
        except ActpError as error:
            self._once["error"] = str(error)
        self.stirred.set()

    async def _prompt(self, words: str, label: str) -> None:
        if self._has_prompt():
            self._once["refused"] = "Your last prompt is still running. Wait for it, or stop it."
        elif not words.strip():
            self._once["refused"] = "The prompt is empty."
        elif self._attachment.ended is None:
            blocks = [{"type": "text", "text": words}]
            request_id = acp.LABEL_SIGN + label[:LABEL_CHARACTERS]
            await self._sessions.prompt(self._attachment, self._session, blocks, request_id)
            if self._attachment.ended is None:  # or else the page's next socket finds out
                self._once["sent"] = True

    async def _answer(self, action: Json) -> None:
        asked = next((a for a in self._asked.values() if a.key == action.get("question")), None)
        if asked is None:
            raise ActpError("That question has been answered already.")
        result = asked.result(string(action.get("choice")), mapping(action.get("values")))
        del self._asked[asked.id]
        await self._send(rpc.result(asked.id, result))

    async def _cancel(self) -> None:
        """Take back a prompt of ours that still waits, or else stop the running turn."""
        if self._held():
            await self._send(rpc.notification("session/cancel", {"sessionId": self._session.name}))
            self._once["unsent"] = True
        elif self._attachment.ended is None:
            self._sessions.cancel(self._session)

    async def _send(self, *messages: bytes) -> None:
        if messages:
            await self._attachment.send(lines.join(list(messages)))
