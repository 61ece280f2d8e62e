"""The list of a user's sessions, those that wait for an answer first."""

import asyncio
import os

from actp.config.tokens import Token
from actp.core import questions, sessions
from actp.core.records import Session
from actp.doors import viewers
from actp.doors.chat.markup import show
from actp.server.api import is_visible
from actp.server.context import Context
from actp.wire.jsontext import Json

LISTED_SESSIONS = 100
_URGENCY = {"waiting": 0, "running": 1}


def describe(server: Context, token: Token, session: Session) -> Json:
    board = server.hub.board
    grant = board.rules.grant(token.name, session.agent)
    names = {path: name for name, path in grant.workspaces.items()}
    return {
        "id": session.name,
        "agent": session.agent,
        "agent_name": grant.agent.name,
        "title": session.title,
        "folder": names.get(session.cwd) or os.path.basename(session.cwd),
        "state": sessions.state(board, session),
        "question": next(map(questions.title, questions.of(board, session)), ""),
        "time": session.updated_at,
    }


class Overview:
    def __init__(self, server: Context, token: Token) -> None:
        self.stirred = asyncio.Event()  # never set: looking now and then is enough
        self._server, self._token = server, token
        self._picture: Json = {}
        self._drawn_at: object = None

    async def picture(self) -> Json:
        if (revision := viewers.revision(self._server)) != self._drawn_at:
            self._picture, self._drawn_at = self._draw(), revision
        return self._picture

    def _draw(self) -> Json:
        server, board = self._server, self._server.hub.board
        token = server.rules.tokens[self._token.name]
        visible = [s for s in board.sessions.values() if is_visible(board, token, s)]
        visible.sort(key=lambda s: (_URGENCY.get(sessions.state(board, s), 2), -s.updated_at))
        rows = [
            (str(session.id), show("listed", describe(server, token, session)))
            for session in visible[:LISTED_SESSIONS]
        ]
        agents = token.usable(server.settings)
        return {
            "sessions": rows,
            "older": max(0, len(visible) - LISTED_SESSIONS),
            "host": server.rules.host,
            "device": token.name,
            "choices": show("choices", agents, token.granted(server.settings), token),
        }

    async def act(self, action: Json) -> None:
        """The list asks for nothing."""

    async def close(self) -> None:
        """It holds no link."""
