"""What `actp status` shows of the server's links, agent processes and sessions."""

import os
import time
from collections.abc import Callable

from actp import __version__
from actp.core.records import Session
from actp.server import storage
from actp.server.hub import Hub
from actp.server.readiness import Readiness
from actp.server.reloading import Reloader
from actp.server.sessions import PROMPT, Sessions
from actp.wire.jsontext import Json

RECENT_SESSIONS = 100  # listed besides the live ones


def describe_session(sessions: Sessions, session: Session) -> Json:
    """A session as the HTTP API and the status list it."""
    return {
        "id": session.client_session_id,
        "agent": session.agent,
        "user": session.user,
        "title": session.title,
        "titleGiven": session.title_given,
        "cwd": session.cwd,
        "here": sessions.is_in_client_copy(session),
        "state": sessions.state(session),
        "outcome": sessions.outcome(session) or None,
        "job": session.job is not None,
        "batch": session.job.batch if session.job else "",
        "watchers": sum(link.state == "attached" for link in sessions.watchers(session)),
        "createdAt": session.created_at,
        "updatedAt": session.updated_at,
    }


class Status:
    def __init__(
        self, hub: Hub, sessions: Sessions, readiness: Readiness, reloader: Reloader
    ) -> None:
        self.started_at = time.time()
        self._hub = hub
        self._sessions = sessions
        self._readiness = readiness
        self._reloader = reloader
        self._parts: dict[str, Callable[[], object]] = {}

    def add(self, key: str, describe: Callable[[], object]) -> None:
        """Give a feature a key in the status."""
        self._parts[key] = describe

    def describe(self, url: str) -> Json:
        rules = self._hub.rules
        recent = self._sessions.recent(None, RECENT_SESSIONS)
        return {
            "version": __version__,
            "pid": os.getpid(),
            "url": url,
            **{key: describe() for key, describe in self._parts.items()},
            "name": rules.host,
            "startedAt": self.started_at,
            "problem": self._problem() or None,
            "agents": [
                {"error": "", "authHint": ""} | self._readiness.describe(agent)
                for agent in rules.server.agents
            ],
            "links": self._links(),
            "runs": self._runs(),
            "sessions": [self._session(each) for each in recent.sessions],
            "moreSessions": recent.next is not None,
            "questions": self._questions(),
        }

    def _session(self, session: Session) -> Json:
        sessions = self._sessions
        shown = {"progress": sessions.progress(session), "hasJob": sessions.has_job(session)}
        return describe_session(sessions, session) | shown

    def _problem(self) -> str:
        damage = storage.damage_note(self._hub.rules.server.state_dir)
        problems = (self._hub.problem or damage, self._reloader.problem)
        return " Also: ".join(filter(None, problems))

    def _links(self) -> list[Json]:
        board = self._hub.board
        working = {request.link for request in board.requests.values() if request.method == PROMPT}
        return [
            {
                "id": link.label,
                "agent": link.agent,
                "token": link.token,
                "user": link.user,
                "client": link.client,
                "state": link.state,
                "since": link.since,
                "running": link.id in working,
                "backlogBytes": self._hub.engine.backlog_bytes(link.id),
            }
            for link in board.links.values()
            if link.state != "left" or link.id in working
        ]

    def _runs(self) -> list[Json]:
        return [
            {
                "id": run.name,
                "agent": run.agent,
                "token": run.token,
                "state": run.state,
                "spare": not run.link,
                "keeperPid": run.keeper_pid,
                "since": run.since,
            }
            for run in self._hub.board.runs.values()
        ]

    def _questions(self) -> list[Json]:
        return [
            {
                "agent": question.agent,
                "session": question.session.client_session_id if question.session else "",
                "method": question.method,
                "title": question.title,
                "since": question.since,
            }
            for question in self._sessions.questions()
        ]
