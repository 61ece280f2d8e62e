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
_JOB_WORDS = {
    "done": "has finished a job",
    "failed": "could not finish a job",
    "check_failed": "has ended a job whose check fails",
}


class News(NamedTuple):
    session: Session
    title: str  # names only the agent and the host
    question: OpenQuestion | None


class Attention:
    """Calls `announce` when a question has waited, or work ends with nobody attached."""

    def __init__(self, server: Context, announce: Callable[[News], None]) -> None:
        self._server = server
        self._announce = announce
        self._announced: set[int] = set()  # open questions

    def observe(self, event: events.Event) -> None:
        if isinstance(event, events.JobEnded) and event.outcome in _JOB_WORDS:
            self._tell_unless_watched(event.session, _JOB_WORDS[event.outcome])
        elif isinstance(event, events.TurnEnded) and not self._is_job(event.session):
            self._tell_unless_watched(event.session, "has ended its turn")

    def _is_job(self, session: Session) -> bool:
        return self._server.sessions.job_report(session) is not None

    def _tell_unless_watched(self, session: Session, words: str) -> None:
        if all(link.state != "attached" for link in self._server.sessions.watchers(session)):
            self._tell(session, words, None)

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
