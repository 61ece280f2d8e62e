"""One AHP client: its subscriptions, and the loop that keeps them up to date.

It outlives its socket for a while, so that `reconnect` can go on from where it was.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from actp.config.catalog import credential_names
from actp.config.schema import Agent
from actp.config.tokens import Token
from actp.core.records import Session
from actp.doors.ahp import credentials, protocol
from actp.doors.ahp.links import Links
from actp.doors.ahp.outbox import Outbox
from actp.doors.ahp.protocol import ROOT
from actp.doors.ahp.view import View, describe, find_by_public_id, public_id
from actp.errors import Refused
from actp.net.socket import Socket
from actp.server.context import Context
from actp.wire.jsontext import Json
from actp.wire.rpc import RpcError

MAX_VIEWS = 256  # for each client, since each holds a session's whole history
LISTED_SESSIONS = 500  # the newest, whose changes the root channel announces
_STATUSES = {"waiting": protocol.NEEDS_INPUT, "running": protocol.WORKING}

Spawn = Callable[[Coroutine[Any, Any, None]], None]


def echo_key(channel: str, action: Json) -> tuple[object, ...]:
    """Equal for a client's action and for the same one when the transcript shows it."""
    names = ["type", "turnId"]
    if action.get("type") == "chat/toolCallConfirmed":
        names += ["toolCallId", "approved"]
    return channel, *(str(action.get(name)) for name in names)


class Client:
    def __init__(self, server: Context, token: Token, id: str, name: str, socket: Socket) -> None:
        self.server = server
        self.sessions = server.sessions
        self.id = id
        self.out = Outbox(socket)
        self.links = Links(server, token, name, self.wake)
        self.channels: set[str] = set()
        self.expected: dict[tuple[object, ...], Json] = {}  # the origins of actions under way
        self.creating: dict[str, asyncio.Event] = {}
        self.schemes: dict[str, str] = {}  # as this client spelled the sessions that it made
        self.read: set[int] = set()  # sessions that it has marked so
        self._is_vscode = name.startswith("vscode")
        self._views: dict[str, View] = {}
        self._agents: list[Json] = []
        self._listed: dict[str, Json] = {}
        self._listed_at: object = None  # the revision of the whole list
        self._stale: set[Session | None] = set()  # entries of the list; None stands for all
        self._woken = asyncio.Event()
        self._synced = asyncio.Event()

    @property
    def token(self) -> Token:
        return self.links.token

    def agents(self) -> list[Agent]:
        return self.token.usable(self.server.settings)

    # Sessions

    def find(self, channel: str) -> Session | None:
        id = protocol.session_id(protocol.session_uri(channel))
        return find_by_public_id(self.sessions, self.token, id)

    def require(self, uri: str) -> Session:
        if session := self.find(uri):
            return session
        raise RpcError(protocol.NO_SESSION, f"no session {uri}; listSessions gives yours")

    def remove(self, session: Session) -> None:
        """Raises Refused if it is busy."""
        entry = self.summary(session)
        self.sessions.remove(session)
        self._listed.setdefault(entry["resource"], entry)  # so that an old one is announced too
        self.relist()

    def summary(self, session: Session) -> Json:
        id = public_id(session)
        # VS Code takes a session's scheme for its provider; other clients expect AHP's own.
        usual = session.agent if self._is_vscode else protocol.SESSION_SCHEME
        status = _STATUSES.get(self.sessions.state(session), protocol.IDLE)
        if session.id in self.read:
            status |= protocol.READ
        return describe(session) | {
            "resource": f"{self.schemes.get(id, usual)}:/{id}",
            "status": status,
            "createdAt": protocol.timestamp(session.created_at),
            "modifiedAt": protocol.timestamp(session.updated_at),
        }

    @asynccontextmanager
    async def using(self, channel: str) -> AsyncIterator[View]:
        """The view of a session's or a chat's channel, up to date with the transcript."""
        uri = protocol.session_uri(channel)
        if creating := self.creating.get(protocol.session_id(uri)):
            await creating.wait()
        session = self.require(uri)
        is_new = uri not in self._views or self._views[uri].session is not session
        if uri not in self._views and len(self._views) >= MAX_VIEWS:
            message = f"a client may follow {MAX_VIEWS} sessions at once; unsubscribe from some"
            raise RpcError(protocol.DENIED, message)
        if is_new:
            self._views[uri] = View(self.sessions, session, uri, self.emit)
        view = self._views[uri]
        view.users += 1
        try:
            await view.catch_up(self.out.socket.drained)
            if is_new:
                view.end_unmarked_turn()
            yield view
        finally:
            view.users -= 1
            self.wake()

    def drop_views(self) -> None:
        """They hold whole sessions, which in a cycle would wait for a rare full collection."""
        self._views.clear()

    # Channels

    def subscribe(self, channel: str, view: View | None) -> Json:
        """Send the snapshot before the next `await`. Only the root has no view."""
        if view is None:
            self._follow_root()
        state = view.snapshot(channel) if view else {"agents": self._agents}
        self.channels.add(channel)
        return {"resource": channel, "state": state, "fromSeq": self.out.seq}

    def emit(self, channel: str, action: Json) -> None:
        origin = self.expected.pop(echo_key(channel, action), None) if self.expected else None
        if origin or channel in self.channels:
            self.out.act(channel, action, origin)
        if channel in self._views:
            self.relist(self._views[channel].session)

    def notify_root(self, method: str, **params: object) -> None:
        if ROOT in self.channels:
            self.out.notify(method, {"channel": ROOT, **params})

    # Keeping up to date

    def wake(self) -> None:
        self._woken.set()

    def relist(self, session: Session | None = None) -> None:
        """Bring one session's entry in the list up to date, or the whole root."""
        if ROOT in self.channels:
            self._stale.add(session)
        self.wake()

    def poll(self) -> None:
        """Check for the changes that no event announces."""
        self.links.unwatch_all_but({view.session.id for view in self._views.values()})
        if self._listed_at != self.server.sessions.revision():
            self.relist()
        self.wake()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._synced.wait()

    async def follow(self, spawn: Spawn) -> None:
        """Runs while there is a socket. A slow client only falls behind in the transcript."""
        self.relist()
        while True:
            await self._woken.wait()
            self._woken.clear()
            await self.out.socket.drained.wait()
            self._sync_views(spawn)
            self._sync_list()
            self._synced.set()
            self._synced = asyncio.Event()
            await asyncio.sleep(0)

    def _sync_views(self, spawn: Spawn) -> None:
        for view in list(self._views.values()):
            if self._drop_if_unused(view):
                continue
            if view.read():
                self.wake()
            if self._should_watch(view):
                spawn(self._watch(view))

    def _sync_list(self) -> None:
        if None in self._stale:
            self._follow_root()
        stale = self._stale
        self._stale = set()
        for session in filter(None, stale):
            if self.sessions.is_visible(self.token, session):
                self._follow_entry(self.summary(session))

    def _drop_if_unused(self, view: View) -> bool:
        """True if it was dropped, because its session is gone or nothing uses it."""
        channels = {view.uri, view.chat_uri}
        if not self.sessions.is_visible(self.token, view.session):
            view.gone = True
            self.emit(view.uri, {"type": "session/chatRemoved", "chat": view.chat_uri})
            self.channels -= channels
        elif view.users or channels & self.channels:
            return False
        del self._views[view.uri]
        return True

    def _should_watch(self, view: View) -> bool:
        before = view.watched
        run = self.sessions.live_run(view.session)
        view.watched = run, self.links.losses
        return bool(run) and view.watched != before

    async def _watch(self, view: View) -> None:
        # Without a link the view still follows the transcript, and an answer will say what failed.
        with suppress(Refused, RpcError):
            await self.links.watch(view.session)

    def _follow_root(self) -> None:
        self._listed_at = self.server.sessions.revision()
        self._stale = set()
        agents = [
            {
                "provider": agent.id,
                "displayName": agent.name,
                "description": agent.description,
                "models": [],
                "protectedResources": credentials.resources(credential_names(agent)),
            }
            for agent in self.agents()
        ]
        if agents != self._agents:
            self._agents = agents
            self.emit(ROOT, {"type": "root/agentsChanged", "agents": agents})
        self._follow_list()

    def _follow_list(self) -> None:
        recent = self.sessions.recent(self.token, LISTED_SESSIONS).sessions
        entries = {entry["resource"]: entry for entry in map(self.summary, recent)}
        for uri in self._listed.keys() - entries.keys():
            if session := self.find(uri):  # it is only too old to be followed
                self._follow_entry(self.summary(session))
            else:
                self.notify_root("root/sessionRemoved", session=uri)
            del self._listed[uri]
        for uri, entry in entries.items():
            if uri not in self._listed:
                self._listed[uri] = entry
                self.notify_root("root/sessionAdded", summary=entry)
            self._follow_entry(entry)

    def _follow_entry(self, entry: Json) -> None:
        uri = entry["resource"]
        before = self._listed.get(uri, entry)
        if before != entry:
            self._listed[uri] = entry
            changes = {key: item for key, item in entry.items() if before[key] != item}
            self.notify_root("root/sessionSummaryChanged", session=uri, changes=changes)
