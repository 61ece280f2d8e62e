"""The list of a user's sessions, those that wait for an answer first."""

import asyncio

from actp.config.tokens import Token
from actp.core.records import Session
from actp.doors.chat import folders, outcomes
from actp.doors.chat.markup import show
from actp.server.context import Context
from actp.server.sessions import EVERY_SESSION
from actp.wire.jsontext import Json

SEARCHED_SESSIONS = 10_000
SEARCH_CHARACTERS = 200
LISTED_SESSIONS = 100
_URGENCY = {"waiting": 0, "running": 1, "checking": 1, "preparing": 1, "queued": 2}


def describe(server: Context, token: Token, session: Session) -> Json:
    questions = server.sessions.questions(session)
    grant = server.rules.grant(token.name, session.agent)
    progress = server.sessions.progress(session)
    return {
        "id": session.client_session_id,
        "agent": session.agent,
        "agent_name": grant.agent.name,
        "title": session.title,
        "folder": folders.name_of(server, grant.workspaces, session.cwd),
        "progress": progress,
        "badge": outcomes.badge(progress),
        "has_job": server.sessions.has_job(session),
        "question": questions[0].title if questions else "",
        "time": session.updated_at,
    }


class Overview:
    """With `search`, only sessions that have each of its words in their title, folder or agent."""

    def __init__(self, server: Context, token: Token, search: str = "") -> None:
        self.changed = asyncio.Event()  # never set: polling is enough for the list
        self._server = server
        self._token = token
        self._words = search[:SEARCH_CHARACTERS].casefold().split()
        self._found: list[int] | None = None  # by the search, which reads old sessions only once
        self._state: Json = {}
        self._revision: object = None  # that `_state` shows

    async def render_state(self) -> Json:
        if self._found is None:
            self._found = await self._search() if self._words else []
        revision = self._server.sessions.revision()
        if revision != self._revision:
            self._state = self._render(self._found)
            self._revision = revision
        return self._state

    async def _search(self) -> list[int]:
        found: list[int] = []
        pages = self._server.sessions.pages(self._token, EVERY_SESSION, SEARCHED_SESSIONS)
        async for page in pages:
            described = ((s, describe(self._server, self._token, s)) for s in page.sessions)
            found += [session.id for session, facts in described if self._matches(facts)]
            if len(found) >= LISTED_SESSIONS:
                break
        return found[:LISTED_SESSIONS]

    def _matches(self, facts: Json) -> bool:
        text = " ".join(facts[key] for key in ("title", "folder", "agent_name")).casefold()
        return all(word in text for word in self._words)

    def _render(self, found: list[int]) -> Json:
        server = self._server
        token = server.rules.tokens[self._token.name]
        recent = server.sessions.recent(token, LISTED_SESSIONS)
        older = filter(None, (server.sessions.by_id(token, id) for id in found))
        candidates = {session.id: session for session in (*recent.sessions, *older)}
        rows = []
        for session in sorted(candidates.values(), key=self._urgency):
            facts = describe(server, token, session)
            if self._matches(facts):
                rows.append((str(session.id), show("listed", facts)))
        agents = token.usable(server.settings)
        return {
            "sessions": rows,
            "older": len(found) == LISTED_SESSIONS if self._words else recent.next is not None,
            "host": server.rules.host,
            "choices": show("choices", agents, token.granted(server.settings), token),
        }

    def _urgency(self, session: Session) -> int:
        return _URGENCY.get(self._server.sessions.progress(session), len(_URGENCY))

    async def act(self, action: Json) -> None:
        """The list has no actions."""

    async def close(self) -> None:
        """The list holds no link."""
