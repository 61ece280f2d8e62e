"""The list of a user's sessions, those that wait for an answer first."""

import asyncio
import os

from actp.config.tokens import Token
from actp.core.records import Session
from actp.doors.chat.markup import show
from actp.server.context import Context
from actp.wire.jsontext import Json

LISTED_SESSIONS = 100
_URGENCY = {"waiting": 0, "running": 1}


def describe(server: Context, token: Token, session: Session) -> Json:
    questions = server.sessions.questions(session)
    grant = server.rules.grant(token.name, session.agent)
    names = {path: name for name, path in grant.workspaces.items()}
    return {
        "id": session.client_session_id,
        "agent": session.agent,
        "agent_name": grant.agent.name,
        "title": session.title,
        "folder": names.get(session.cwd) or os.path.basename(session.cwd),
        "state": server.sessions.state(session),
        "question": questions[0].title if questions else "",
        "time": session.updated_at,
    }


class Overview:
    def __init__(self, server: Context, token: Token) -> None:
        self.changed = asyncio.Event()  # never set: polling is enough for the list
        self._server = server
        self._token = token
        self._state: Json = {}
        self._revision: object = None  # that `_state` shows

    async def render_state(self) -> Json:
        revision = self._server.sessions.revision()
        if revision != self._revision:
            self._state = self._render()
            self._revision = revision
        return self._state

    def _render(self) -> Json:
        server = self._server
        token = server.rules.tokens[self._token.name]
        recent = server.sessions.recent(token, LISTED_SESSIONS)
        listed = sorted(recent.sessions, key=self._urgency)
        rows = [
            (str(session.id), show("listed", describe(server, token, session)))
            for session in listed
        ]
        agents = token.usable(server.settings)
        return {
            "sessions": rows,
            "older": recent.next is not None,
            "host": server.rules.host,
            "device": token.name,
            "choices": show("choices", agents, token.granted(server.settings), token),
        }

    def _urgency(self, session: Session) -> int:
        return _URGENCY.get(self._server.sessions.state(session), len(_URGENCY))

    async def act(self, action: Json) -> None:
        """The list has no actions."""

    async def close(self) -> None:
        """The list holds no link."""
