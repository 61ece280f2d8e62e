"""When a session needs a person. Every kind of notification is sent at these moments."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from actp.core import events
from actp.core.records import Session
from actp.server.context import Context
from actp.server.sessions import OpenQuestion

POLL_SECONDS = 0.5


class News(NamedTuple):
    session: Session
    title: str  # names only the agent and the host
    question: OpenQuestion | None


class Attention:
    """Calls `announce` when a question has waited, or a turn ends with nobody attached."""

    def __init__(self, server: Context, announce: Callable[[News], None]) -> None:
        self._server = server
        self._announce = announce
        self._announced: set[int] = set()  # open questions

    def observe(self, event: events.Event) -> None:
        if isinstance(event, events.TurnEnded):
            session = event.session
            if all(link.state != "attached" for link in self._server.sessions.watchers(session)):
                self._tell(session, "has ended its turn", None)

    async def watch_questions(self) -> None:
        """Of a session's questions that come due together, only the oldest is announced."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            asked_by = time.time() - self._server.settings.notify_after
            due = [each for each in self._server.sessions.questions() if each.since <= asked_by]
            new = {each.session: each for each in reversed(due) if each.id not in self._announced}
            self._announced = {each.id for each in due}
            for session, question in new.items():
                if session:
                    self._tell(session, "is waiting for your answer", question)

    def _tell(self, session: Session, words: str, question: OpenQuestion | None) -> None:
        rules = self._server.rules
        agent = rules.server.agent(session.agent)
        title = f"{agent.name if agent else session.agent} on {rules.host} {words}"
        self._announce(News(session, title, question))
