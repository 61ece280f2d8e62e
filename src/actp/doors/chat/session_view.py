"""One session on one socket: follows its link, renders it, and carries out the page's actions."""

import asyncio
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from actp.acp.client import Call, Request
from actp.acp.conversation import Change
from actp.acp.follower import Asked, Event, Follower, Withdrawn
from actp.acp.parts import text_block
from actp.acp.questions import Question
from actp.acp.shapes import Json, mapping, string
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
from actp.wire import acp, lines

JOINED = "joined"  # the id of the reply that follows the replay
LABEL_CHARACTERS = 32
NOT_ARRIVED = "The connection dropped before your prompt arrived. Send it again."
NOT_SHARED = (
    "This session is open over ACP v2 or the harness route, and cannot be shared. "
    "This is its history so far; answer and prompt in its own client."
)


def _require(server: Context, token: Token, session: Session | None) -> Session:
    if session is None or not server.sessions.is_visible(token, session):
        raise Refused(404, "unknown_session", "This session was removed, or is not yours.")
    return session


@dataclass
class _ShownQuestion:
    question: Question
    key: str

    @cached_property
    def html(self) -> str:
        return asking.render(self.question, self.key)


class SessionView:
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
        self.changed = asyncio.Event()
        self._server = server
        self._sessions = server.sessions
        self._token = token
        self._session = session
        self._attachment = attachment
        self._link = attachment.link
        channel = server.hub.channel(self._link)
        self._stale_lines = channel.queued - channel.acked  # the replay repeats them
        self._follower = Follower(session.client_session_id)
        self._log = Log()
        self._rendering = asyncio.Lock()  # a thread reads the conversation meanwhile
        self._questions: dict[Question, _ShownQuestion] = {}
        self._joined = False
        self._wants_earlier = False
        self._once: Json = {}  # what the page is told a single time
        self._failure = ""  # of the latest prompt
        self._sending = sending
        self._was_queued = any(prompt.label == sending for prompt in self._queued())
        self._shared = self._sessions.subscribe(self._link, session, JOINED)
        self._reader = asyncio.create_task(self._read())

    async def close(self) -> None:
        self._reader.cancel()
        self._attachment.close()
        # A cancelled task keeps this object in a cycle, which waits for a rare full collection.
        self._follower = Follower()
        self._log = Log()
        self._questions = {}

    # From the link

    async def _read(self) -> None:
        try:
            async for data in self._attachment:
                async with self._rendering:
                    for line in filter(None, lines.split(data)):
                        self._receive(line)
                await self._flush()
                self.changed.set()
        finally:
            self.changed.set()

    def _receive(self, line: bytes) -> None:
        message = self._follower.client.receive(line)
        if isinstance(message, Call) and message.error:
            self._failure = message.error.message
        if self._stale_lines:
            self._stale_lines -= 1
            return
        for event in self._follower.handle(message):
            self._handle(event)

    def _handle(self, event: Event) -> None:
        match event:
            case Change():
                self._log.record(event)
            case Asked(question):
                if number := self._sessions.question_behind(question.id):
                    self._questions[question] = _ShownQuestion(question, str(number))
            case Withdrawn(question):
                self._questions.pop(question, None)
            case Call() if event.id == JOINED:
                self._joined = True
            case Request():
                self._follower.client.refuse(event)

    async def _flush(self) -> None:
        if data := self._follower.client.take_output():
            await self._attachment.send(data)

    # To the page

    async def render_state(self) -> Json:
        """What the page should show. Raises Refused once the link or the session is gone."""
        self._require_link()
        if not self._joined:
            return {}
        async with self._rendering:
            questions = list(self._questions.values())
            rows, forms = await asyncio.to_thread(self._render, self._log, questions)
        session = _require(self._server, self._token, self._session)
        self._report_arrival()
        self._report_failure()
        facts = describe(self._server, self._token, session)
        queued = [prompt.blocks[0]["text"] for prompt in self._queued()]
        status = show("status", facts, queued, self._log.empty, "" if self._shared else NOT_SHARED)
        once = self._once | rows
        self._once = {}
        return {
            "heading": show("heading", facts),
            "tail": [*forms, ("status", status)],
            "composer": {
                "shown": self._shared,
                "working": self._sessions.is_working(session) or bool(queued),
                "open": not self._has_prompt(),
            },
            "once": once,
        }

    def _require_link(self) -> None:
        if not self._reader.done():
            return
        self._reader.result()
        code, reason = self._attachment.ended or ("", "")
        if code == "replaced":
            reason = "This session is open in another tab."
        raise Refused(410, code, reason)

    def _report_arrival(self) -> None:
        if not self._sending:
            return
        if self._was_queued or self._follower.turn_for(self._sending):
            self._once["sent"] = True
        else:
            self._once["refused"] = NOT_ARRIVED
        self._sending = ""

    def _report_failure(self) -> None:
        """A prompt that failed before it began has no turn to show the reason, or to keep it."""
        latest_turns = self._follower.conversation.turns[-2:]
        if self._failure and not any(turn.error == self._failure for turn in latest_turns):
            self._once |= {"error": self._failure, "unsent": True}
        self._failure = ""

    def _render(
        self, log: Log, questions: list[_ShownQuestion]
    ) -> tuple[Json, list[tuple[str, str]]]:
        """Runs in a thread."""
        updates = log.take_updates()
        if self._wants_earlier:
            self._wants_earlier = False
            earlier = log.earlier()
            updates |= earlier | {"rows": earlier["rows"] + updates.get("rows", [])}
        return updates, [(shown.key, shown.html) for shown in questions]

    def _queued(self) -> list[QueuedPrompt]:
        queued = self._sessions.queued_prompts(self._session)
        return [prompt for prompt in queued if prompt.link == self._link.id]

    def _has_prompt(self) -> bool:
        return self._sessions.owns_turn(self._link, self._session) or bool(self._queued())

    # From the page

    async def act(self, action: Json) -> None:
        try:
            match action.get("do"):
                case "earlier":
                    self._wants_earlier = True
                case "prompt" if self._shared:
                    await self._prompt(string(action.get("text")), string(action.get("label")))
                case "answer":
                    await self._answer(action)
                case "cancel" if self._shared:
                    await self._cancel()
        except ActpError as error:
            self._once["error"] = str(error)
        self.changed.set()

    async def _prompt(self, words: str, label: str) -> None:
        if self._has_prompt():
            self._once["refused"] = "Your last prompt is still running. Wait for it, or stop it."
        elif not words.strip():
            self._once["refused"] = "The prompt is empty."
        elif self._attachment.ended is None:
            request_id = acp.LABEL_SIGN + label[:LABEL_CHARACTERS]
            blocks = [text_block(words)]
            await self._sessions.prompt(self._attachment, self._session, blocks, request_id)
            if self._attachment.ended is None:  # or else the page's next socket finds out
                self._once["sent"] = True

    async def _answer(self, action: Json) -> None:
        key = action.get("question")
        question = next((each for each, shown in self._questions.items() if shown.key == key), None)
        if question is None:
            raise ActpError("That question has been answered already.")
        button = string(action.get("choice"))
        result = asking.read_answer(question, button, mapping(action.get("values")))
        del self._questions[question]
        self._follower.answer(question, result)
        await self._flush()

    async def _cancel(self) -> None:
        """Take back a prompt of ours that still waits, or else stop the running turn."""
        if self._queued():
            self._follower.client.notify(
                "session/cancel", {"sessionId": self._session.client_session_id}
            )
            await self._flush()
            self._once["unsent"] = True
        elif self._attachment.ended is None:
            self._sessions.cancel(self._session)
