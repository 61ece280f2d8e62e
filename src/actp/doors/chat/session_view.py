"""One session on one socket: follows its link, renders it, and carries out the page's actions."""

import asyncio
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from actp.acp.client import Call, Request
from actp.acp.conversation import Change
from actp.acp.follower import Asked, Event, Follower, Withdrawn
from actp.acp.questions import Question
from actp.acp.shapes import Json, mapping, string
from actp.config.tokens import Token
from actp.core.records import Session
from actp.doors.chat import asking, links, outcomes, pickers, prompts
from actp.doors.chat.log import START, Log, Position
from actp.doors.chat.markup import show
from actp.doors.chat.overview import describe
from actp.doors.chat.receipts import Handler, Receipts
from actp.errors import ActpError, Refused
from actp.server.attachment import Attachment
from actp.server.context import Context
from actp.server.sessions import QueuedPrompt
from actp.wire import acp, lines

JOINED = "joined"  # the id of the reply that follows the replay
WHOLE_JOB = -1  # in place of a turn's id, whichever stage the job has reached
LISTED_COMMANDS = 500
COMMAND_CHARACTERS = 200
MOST_EARLIER_PAGES = 8  # for one tap; each tap brings twice as many as the last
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
    key: str  # the same on every socket, so that a half-filled form survives a lost one

    @cached_property
    def html(self) -> str:
        return asking.render(self.question)


@dataclass
class Visit:
    """What a page says as it connects."""

    agent: str
    session: str
    unsettled: list[str]  # the labels of its prompts that are not known to have begun
    first_row: Position | None  # of those that it has from an older socket


class SessionView:
    """`open` attaches a link, and `close` detaches it.

    To add to the page, give `render_state` a key and `_handlers` an action.
    """

    @classmethod
    async def open(cls, server: Context, token: Token, visit: Visit, receipts: Receipts) -> Self:
        """Raises Refused."""
        found = server.sessions.by_name(token, visit.agent, visit.session)
        session = _require(server, token, found)
        attachment = await links.attach(server, token, session)
        try:
            _require(server, token, session)  # it may have been removed meanwhile
        except Refused:
            server.hub.leave(attachment.link)
            raise
        return cls(server, token, session, attachment, visit, receipts)

    def __init__(
        self,
        server: Context,
        token: Token,
        session: Session,
        attachment: Attachment,
        visit: Visit,
        receipts: Receipts,
    ) -> None:
        self.changed = asyncio.Event()
        self._server = server
        self._sessions = server.sessions
        self._token = token
        self._session = session
        self._attachment = attachment
        self._link = attachment.link
        self._receipts = receipts
        channel = server.hub.channel(self._link)
        self._stale_lines = channel.queued - channel.acked  # the replay repeats them
        self._follower = Follower(session.client_session_id)
        self._log = Log()
        if visit.first_row:
            self._log.reach_back_to(visit.first_row)
        self._rendering = asyncio.Lock()  # a thread reads the conversation meanwhile
        self._questions: dict[Question, _ShownQuestion] = {}
        self._joined = False
        self._wants_earlier = False
        self._earlier_pages = 1
        self._replies: list[Json] = []
        self._problem = ""  # a request of ours has failed
        self._fates = prompts.Fates(visit.unsettled, [each.label for each in self._queued()])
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
        if isinstance(message, Call):
            self._note_reply(message)
        if self._stale_lines:
            self._stale_lines -= 1
            return
        for event in self._follower.handle(message):
            self._handle(event)

    def _note_reply(self, call: Call) -> None:
        reason = call.error.message if call.error else ""
        if call.label:
            self._fates.answered(call.label, reason)
        elif reason:
            self._problem = reason

    def _handle(self, event: Event) -> None:
        match event:
            case Change():
                self._log.record(event)
                if event.kind == "started" and event.turn:
                    self._fates.began(event.turn.label)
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
        # Taken first, so that the state that goes with a reply shows what its action did.
        replies = self._replies
        self._replies = []
        async with self._rendering:
            if self._sessions.state(self._session) == "stopped":
                self._log.abandon_tools()
            questions = self._open_questions()
            once, cards = await asyncio.to_thread(self._render, self._log, questions)
            news = {"replies": replies, "fates": self._fates.take_news(), "problem": self._problem}
        self._problem = ""
        if self._log.is_catching_up:
            self.changed.set()
        once |= {key: item for key, item in news.items() if item}
        return self._describe() | {"questions": cards, "once": once}

    def _describe(self) -> Json:
        session = _require(self._server, self._token, self._session)
        facts = describe(self._server, self._token, session)
        queued = [(each.label, show("queued", each, facts)) for each in self._queued()]
        empty = self._log.empty and not queued
        outcome = outcomes.render(self._server, session)
        return {
            "heading": show("heading", facts),
            "badge": facts["badge"],
            "status": show("status", facts, empty, "" if self._shared else NOT_SHARED, outcome),
            "queued": queued,
            "shared": self._shared,
            "turn": self._stop_target(),
            "has_prompt": self._has_prompt(),
            "pickers": pickers.describe(self._sessions.choices(session)),
            "commands": [
                [words[:COMMAND_CHARACTERS] for words in (each.name, each.hint, each.description)]
                for each in self._follower.conversation.settings.commands[:LISTED_COMMANDS]
            ],
        }

    def _require_link(self) -> None:
        if not self._reader.done():
            return
        self._reader.result()
        code, reason = self._attachment.ended or ("", "")
        if code == "replaced":
            reason = "This session is open in another tab."
        raise Refused(410, code, reason)

    def _render(
        self, log: Log, questions: list[_ShownQuestion]
    ) -> tuple[Json, list[tuple[str, str]]]:
        """Runs in a thread."""
        updates = log.take_updates()
        if self._wants_earlier and "replaces" not in updates:
            earlier = log.earlier(self._earlier_pages)
            updates = earlier | {"rows": earlier["rows"] + updates.get("rows", [])}
            self._wants_earlier = False
            self._earlier_pages = min(self._earlier_pages * 2, MOST_EARLIER_PAGES)
        return updates, [(shown.key, shown.html) for shown in questions]

    def _open_questions(self) -> list[_ShownQuestion]:
        """A notification's button answers on this link, which is then sent no withdrawal."""
        keys = {str(question.id) for question in self._sessions.questions(self._session)}
        return [shown for shown in self._questions.values() if shown.key in keys]

    def _stop_target(self) -> int | None:
        """What Stop would stop: a turn's id, WHOLE_JOB, or 0 for work outside a turn."""
        if self._sessions.has_job(self._session):
            return WHOLE_JOB
        if not self._sessions.is_working(self._session):
            return None
        return next((turn.id for turn in self._sessions.running_turns(self._session)), 0)

    def _queued(self) -> list[QueuedPrompt]:
        queued = self._sessions.queued_prompts(self._session)
        return [prompt for prompt in queued if prompt.link == self._link.id]

    def _has_prompt(self) -> bool:
        return self._sessions.owns_turn(self._link, self._session) or bool(self._queued())

    # From the page. Each action names what it is about, so a late one touches nothing else.

    async def act(self, action: Json) -> None:
        handler = self._handlers().get(string(action.get("do")), _refuse_unknown)
        if self._attachment.ended is None:  # or else the page repeats it on its next socket
            reply = await self._receipts.run(self._token.name, action, handler)
            self._replies.append(reply)
        self.changed.set()

    def _handlers(self) -> dict[str, Handler]:
        reading: dict[str, Handler] = {"earlier": self._show_earlier, "start": self._go_to_start}
        if not self._shared:
            return reading
        return reading | {
            "prompt": self._prompt,
            "take_back": self._take_back,
            "stop": self._stop,
            "answer": self._answer,
            "pick": self._pick,
        }

    async def _show_earlier(self, action: Json) -> None:
        self._wants_earlier = True

    async def _go_to_start(self, action: Json) -> None:
        self._log.reach_back_to(START)

    async def _prompt(self, action: Json) -> None:
        if self._has_prompt():
            raise ActpError("Your last prompt is still running. Wait for it, or stop it.")
        agent = self._server.rules.grant(self._token.name, self._session.agent).agent
        blocks = prompts.read_blocks(action, self._server.readiness.describe(agent))
        label = string(action.get("label"))[: prompts.LABEL_CHARACTERS]
        self._fates.sent(label)
        await self._sessions.prompt(self._attachment, self._session, blocks, acp.LABEL_SIGN + label)

    async def _take_back(self, action: Json) -> None:
        label = string(action.get("label"))
        if label not in [prompt.label for prompt in self._queued()]:
            if self._follower.turn_for(label) or self._has_prompt():
                raise ActpError("That prompt had already begun.")
            return
        self._fates.taken_back(label)
        self._follower.client.notify(acp.CANCEL_REQUEST, {"requestId": acp.LABEL_SIGN + label})
        await self._flush()

    async def _stop(self, action: Json) -> None:
        if action.get("turn") == self._stop_target():
            self._sessions.cancel(self._session)

    async def _answer(self, action: Json) -> None:
        key = action.get("question")
        question = next((s.question for s in self._open_questions() if s.key == key), None)
        if question is None:
            raise ActpError(links.QUESTION_CLOSED)
        button = string(action.get("choice"))
        result = asking.read_answer(question, button, mapping(action.get("values")))
        del self._questions[question]
        self._follower.answer(question, result)
        await self._flush()

    async def _pick(self, action: Json) -> None:
        offered = self._sessions.choices(self._session)
        chosen = string(action.get("value"))
        method, params = pickers.request(offered, string(action.get("picker")), chosen)
        session = {"sessionId": self._session.client_session_id}
        self._follower.client.request(method, session | params)
        await self._flush()


async def _refuse_unknown(action: Json) -> None:
    raise ActpError("This session cannot do that. If the server was upgraded, reload the page.")
