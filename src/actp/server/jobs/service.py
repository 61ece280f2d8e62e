"""The job API: what the HTTP API and the pages may do with jobs."""

import asyncio
from collections import defaultdict
from functools import partial

from msgspec.structs import replace

from actp.acp.conversation import Conversation
from actp.acp.parts import Text
from actp.config.tokens import Token
from actp.core.records import Session
from actp.errors import ActpError, Refused
from actp.server.changes import Changes
from actp.server.copies import Copies
from actp.server.hub import Hub
from actp.server.jobs import orders
from actp.server.jobs.book import Book
from actp.server.jobs.orders import JobRequest
from actp.server.jobs.places import Places
from actp.server.jobs.runner import Runner
from actp.server.launcher import Launcher
from actp.server.links import Links
from actp.server.sessions import ENDINGS, Sessions
from actp.server.status import describe_session
from actp.system.background import off_loop
from actp.wire import lines
from actp.wire.acp import TURN_MARK
from actp.wire.folders import WORKSPACE_SCHEME
from actp.wire.jsontext import Json, dig, value

MAX_ANSWER_CHARACTERS = 64_000  # from the end


class Jobs:
    def __init__(
        self,
        hub: Hub,
        launcher: Launcher,
        links: Links,
        sessions: Sessions,
        copies: Copies,
        changes: Changes,
    ) -> None:
        self._hub = hub
        self._launcher = launcher
        self._links = links
        self._sessions = sessions
        self._changes = changes
        self._book = Book(hub)
        self._places = Places(self._book, copies)
        self._submitting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by user
        self.runner = Runner(hub, self._book, launcher, copies)

    async def start(self, token: Token, agent: str, request: JobRequest) -> list[Session]:
        """A job for each of the request's ids. They are on the disk when it returns.

        An id that is already one of this user's jobs starts nothing. Raises Refused.
        """
        self._links.require_agent(token, agent)
        async with self._submitting[token.user]:
            if new := self._new_ids(token, agent, request.ids):
                cwd = request.cwd or self._default_folder(token)
                await self._submit(token, agent, replace(request, ids=new, cwd=cwd))
            await self._book.sync()
        return [self._sessions.require(token, agent, id) for id in request.ids]

    def _new_ids(self, token: Token, agent: str, ids: list[str]) -> list[str]:
        taken = {id for id in ids if self._book.is_taken(agent, id)}
        for id in taken:
            session = self._sessions.by_name(token, agent, id)
            if session is None or session.job is None:
                raise Refused(409, "id_taken", f"the id {id} is in use; choose a random one")
        return [id for id in dict.fromkeys(ids) if id not in taken]

    async def _submit(self, token: Token, agent: str, request: JobRequest) -> None:
        order = orders.to_order(request)
        self._book.check(token, agent, order, len(request.ids))
        try:
            await self._launcher.check(token, agent)
        except ActpError as error:
            raise Refused(503, "agent_unavailable", str(error)) from None
        placed = await self._places.place(token, agent, request, order)
        try:
            self._book.add(token, agent, placed)
        except Refused:
            await off_loop(partial(self._places.discard, placed))
            raise

    def _default_folder(self, token: Token) -> str:
        names = [space.name for space in token.granted(self._hub.rules.server)]
        return WORKSPACE_SCHEME + (token.default_workspace or next(iter(names), ""))

    def has_ended(self, session: Session) -> bool:
        return self._sessions.outcome(session) in (*ENDINGS, "")

    async def describe(self, session: Session, viewer: Token | None) -> Json:
        """Any session's entry in a list, with what came of its latest work. Raises Refused."""
        described = describe_session(self._sessions, session)
        report = self._sessions.job_report(session)
        check = report.check if report else None
        described["error"] = self._sessions.failure(session) or None
        described["turns"] = report.turns if report else None
        described["check"] = check and {
            "command": check.command,
            "passed": check.exit_code == 0,
            "exitCode": check.exit_code,
            "output": check.output,
        }
        cost = session.cost
        described["cost"] = cost and {"amount": cost.amount, "currency": cost.currency}
        if not self.has_ended(session):
            return described | {"answer": None, "changes": None}
        described["answer"] = await self._answer(session)
        described["changes"] = await self._size_of_diff(session, viewer)
        return described

    async def _size_of_diff(self, session: Session, viewer: Token | None) -> Json | None:
        if not session.prompted:  # a copy that was never built would be built for this
            return None
        try:
            files = await self._changes.files(session, viewer)
        except (ActpError, OSError):
            return None
        return {
            "files": len(files),
            "added": sum(file.added or 0 for file in files),
            "removed": sum(file.removed or 0 for file in files),
        }

    async def _answer(self, session: Session) -> str:
        """What the agent said after its last tool call in the latest turn."""
        conversation = Conversation(session.client_session_id)
        mark = TURN_MARK.encode()
        answer = ""
        for data in self._sessions.transcript(session):
            for line in lines.split(data):
                conversation.feed(message := value(line))
                if mark in line and dig(message, "params", "state") == "ended":
                    answer = _last_words(conversation)
                    conversation.forget_turns()
            await asyncio.sleep(0)  # a long history must not keep the loop to itself
        return answer[-MAX_ANSWER_CHARACTERS:]


def _last_words(conversation: Conversation) -> str:
    parts = conversation.turns[-1].parts if conversation.turns else []
    said = [part for part in parts if isinstance(part, Text) and part.role == "agent"]
    return said[-1].text.strip() if said else ""
