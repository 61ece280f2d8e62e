"""A client's ACP links to the switchboard, one for each agent that it uses.

They carry its requests and make it a watcher. What a session says is read from the transcript, so
their output only wakes the client, and any detached one of the token's will do for any client:
after a restart or a reloaded window, turns and questions carry over and `max_links` is not spent.
Only credentials do not carry over: a process that has one client's takes no other's new sessions.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial

from actp.acp.client import Call, Client, Request
from actp.config.tokens import Token
from actp.core.records import Link, Session
from actp.doors import own_links
from actp.doors.ahp.credentials import Credentials
from actp.server.attachment import Attachment
from actp.server.context import Context
from actp.server.links import Caller
from actp.server.startup_port import StartupPort
from actp.wire import acp, rpc
from actp.wire.jsontext import Json
from actp.wire.rpc import RpcError

DOOR = "ahp"

Reply = asyncio.Future[RpcError | None]


class AgentLink(Attachment, StartupPort):
    """The ACP client on one link. It skips session updates, which come from the transcript."""

    def __init__(self, links: "Links", link: Link) -> None:
        super().__init__(links.server.hub, link)
        self._links = links
        self._client = Client()
        self._reader = asyncio.create_task(self._read())

    async def credentials(self, names: list[str]) -> dict[str, str]:
        return self._links.credentials.supplied(names)

    def say(self, words: str) -> None:
        for tell in self._links.waiting:
            tell(words)

    async def start(self, method: str, params: Json, label: str = "") -> Reply:
        """Send a request. The future gets its error, or None."""
        reply: Reply = asyncio.get_running_loop().create_future()
        self._client.request(method, params, label).on_done = partial(_resolve, reply)
        await self._send_output()
        if self.ended:
            self._fail_calls()
        return reply

    async def notify(self, method: str, params: Json) -> None:
        self._client.notify(method, params)
        await self._send_output()

    async def call(self, method: str, params: Json, label: str = "") -> None:
        """Raises RpcError."""
        reply = await self.start(method, params, label)
        if problem := await reply:
            raise problem

    async def _send_output(self) -> None:
        if data := self._client.take_output():
            await self.send(data)

    async def _read(self) -> None:
        async for data in self:
            for updated_session, _, batch in rpc.scan(data):
                if not updated_session:
                    self._receive(batch)
            await self._send_output()
            self._links.wake()
        self._fail_calls()

    def _receive(self, lines: list[bytes]) -> None:
        for message in map(self._client.receive, lines):
            if isinstance(message, Request) and message.method != acp.PERMISSION:
                self._client.refuse(message)

    def _fail_calls(self) -> None:
        _, reason = self.ended or ("", "")
        self._client.fail_calls(reason or "the link to the agent has ended; try again")
        self._links.wake()


def _resolve(reply: Reply, call: Call) -> None:
    if not reply.done():
        reply.set_result(RpcError(call.error.code, call.error.message) if call.error else None)


class Links:
    def __init__(self, server: Context, token: Token, name: str, wake: Callable[[], None]) -> None:
        self.server = server
        self.credentials = Credentials(server)
        self.wake = wake
        self.waiting: list[Callable[[str], None]] = []  # told what a slow start is waiting for
        self.losses = 0  # counts links given up, after which sessions must be watched anew
        self.token = token
        self._name = f"AHP: {name}"
        self._sessions = server.sessions
        self._open: dict[str, AgentLink] = {}
        self._given: dict[str, tuple[int, dict[str, str]]] = {}  # the last link opened, with what
        self._opening: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, agent: str, session: Session | None = None) -> AgentLink:
        """The agent's link. It starts no process until a request needs one. Raises Refused."""
        async with self._opening[agent]:
            found = self._open.get(agent)
            if found is None or found.ended or not self._fits(found.link, session):
                self._detach(agent)
                found = AgentLink(self, await self._link(agent, session))
                self._open[agent] = found
            return found

    def _fits(self, link: Link, session: Session | None) -> bool:
        """A link that may start a process must offer just what the client has supplied."""
        if session and self._sessions.live_run(session):
            return True
        values = self.credentials.given(link.agent)
        if not values:
            return not link.offers
        return self._given.get(link.agent) == (link.id, values)

    async def _link(self, agent: str, session: Session | None) -> Link:
        watchers = self._sessions.watchers(session) if session else []
        usable = [link for link in self._detached(agent) if self._fits(link, session)]
        if link := max(usable, key=lambda link: link in watchers, default=None):
            return self.server.links.take_up(self.token, link)
        self._drop_idle(agent)
        values = self.credentials.given(agent)
        initialize = own_links.initialize(DOOR, forms=False)
        caller = Caller(self.token, agent, self._name, offers=tuple(values), initialize=initialize)
        link = await own_links.open_for(self.server, caller, DOOR)
        self._given[agent] = link.id, values
        return link

    def _detached(self, agent: str) -> list[Link]:
        links = self.server.links.detached(DOOR)
        return [link for link in links if (link.token, link.agent) == (self.token.name, agent)]

    def _drop_idle(self, agent: str) -> None:
        for link in self.server.links.idle(self._detached(agent)):
            self.server.hub.leave(link)

    async def watch(self, session: Session) -> AgentLink:
        """Be asked the questions of a live session. A stopped one stays stopped."""
        found = await self.get(session.agent, session)
        if self._sessions.live_run(session) and found.link not in self._sessions.watchers(session):
            await found.call(
                "session/resume", {"sessionId": session.client_session_id, "cwd": session.cwd}
            )
        return found

    def unwatch_all_but(self, wanted: Collection[int]) -> None:
        """A glance at another client's session must not keep that client's process running."""
        for found in self._open.values():
            if not found.ended:
                self._sessions.unsubscribe_idle(found.link, keep=wanted)

    def _detach(self, agent: str) -> None:
        if (found := self._open.get(agent)) and not found.ended:
            self.server.hub.detach(found.link, found)
            found.end("", "")
            self.losses += 1

    def detach(self) -> None:
        """The socket is lost. Turns go on, and their questions wait."""
        self.losses += 1
        for agent in self._open:
            self._detach(agent)

    def renew(self, agent: str) -> None:
        """A process takes its credentials as it starts, so let the agent's idle ones go."""
        if (found := self._open.get(agent)) and self.server.links.idle([found.link]):
            self._detach(agent)
        self._drop_idle(agent)
