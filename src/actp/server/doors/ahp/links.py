"""A client's ACP links to the switchboard, one for each agent that it uses.

They carry its requests and make it a watcher. What a session says is read from the transcript, so
their output only wakes the client, and any detached one of the token's will do for any client:
after a restart or a reloaded window, turns and questions carry over and `max_links` is not spent.
"""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Callable

from actp import __version__
from actp.config.tokens import Token
from actp.core import questions, sessions
from actp.core.board import Board
from actp.core.records import Link, Session
from actp.server.attachment import Attachment
from actp.server.context import Context
from actp.server.doors.ahp.credentials import Credentials
from actp.wire import lines, rpc
from actp.wire.jsontext import Json, dig, encode, text
from actp.wire.rpc import Message, RpcError

NAME_PREFIX = "AHP: "
_INITIALIZE = {
    "protocolVersion": 1,
    "clientInfo": {"name": "actp-ahp", "version": __version__},
    "clientCapabilities": {"session": {"notices": {}}, "_meta": {"actp/turns": True}},
}

Reply = asyncio.Future[RpcError | None]


class AgentLink(Attachment):
    def __init__(self, links: "Links", link: Link) -> None:
        super().__init__(links.server.hub, link)
        self._links = links
        self._replies: dict[str, Reply] = {}
        self._reader = asyncio.create_task(self._read())

    async def credentials(self, names: list[str]) -> dict[str, str]:
        return self._links.credentials.supplied(names)

    def say(self, words: str) -> None:
        for tell in self._links.waiting:
            tell(words)

    async def start(self, method: str, params: Json, label: str = "") -> Reply:
        """Send a request. The future gets its error, or None."""
        id = secrets.token_hex(8) + (label and sessions.LABEL_SIGN + label)
        self._replies[id] = reply = asyncio.get_running_loop().create_future()
        request = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
        await self.send(encode(request) + b"\n")
        if self.ended:
            self._fail_replies()
        return reply

    async def call(self, method: str, params: Json, label: str = "") -> None:
        """Raises RpcError."""
        if problem := await (await self.start(method, params, label)):
            raise problem

    async def _read(self) -> None:
        async for data in self:
            for session, _, batch in rpc.scan(data):
                for message in filter(None, map(rpc.parse, () if session else batch)):
                    await self._take(message)
            self._links.wake()
        self._fail_replies()

    async def _take(self, message: Message) -> None:
        if not message.method:
            self._settle(text(message.id), _problem(message) if message.failed else None)
        elif message.id is not None and message.method != questions.PERMISSION:
            problem = RpcError(
                rpc.METHOD_NOT_FOUND, f"an AHP client cannot answer {message.method}"
            )
            await self.send(rpc.error(message.id, problem) + b"\n")

    def _settle(self, id: str, problem: RpcError | None) -> None:
        if (reply := self._replies.pop(id, None)) and not reply.done():
            reply.set_result(problem)

    def _fail_replies(self) -> None:
        reason = (self.ended and self.ended[1]) or "the link to the agent has ended; try again"
        for id in list(self._replies):
            self._settle(id, RpcError(rpc.INTERNAL_ERROR, reason))
        self._links.wake()


def _problem(message: Message) -> RpcError:
    error = message.fields["error"]
    code = dig(error, "code")
    return RpcError(code if type(code) is int else rpc.INTERNAL_ERROR, text(error, "message"))


class Links:
    def __init__(self, server: Context, token: Token, name: str, wake: Callable[[], None]) -> None:
        self.server = server
        self.credentials = Credentials(server)
        self.wake = wake
        self.waiting: list[Callable[[str], None]] = []  # told what a slow start is waiting for
        self.losses = 0  # counts links given up, after which sessions must be watched anew
        self._token = token
        self._name = NAME_PREFIX + name
        self._board = server.hub.board
        self._open: dict[str, AgentLink] = {}
        self._opening: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, agent: str, session: Session | None = None) -> AgentLink:
        """The agent's link, initialized. Raises Refused or RpcError."""
        async with self._opening[agent]:
            found = self._open.get(agent)
            if found is None or found.ended or not self._fits(found.link, session):
                self._detach(agent)
                found = self._open[agent] = AgentLink(self, await self._link(agent, session))
            if not found.link.initialize:
                await found.call("initialize", _INITIALIZE)
            return found

    def _fits(self, link: Link, session: Session | None) -> bool:
        """A link that may start a process must offer just what the client has supplied."""
        live = session is not None and is_live(self._board, session)
        return live or link.offers == self.credentials.offers(link.agent)

    async def _link(self, agent: str, session: Session | None) -> Link:
        hub, watchers = self.server.hub, session.watchers if session else []
        # One that lost its socket during `initialize` may never get the answer.
        usable = [k for k in self._detached(agent) if k.initialize and self._fits(k, session)]
        if link := max(usable, key=lambda link: link.id in watchers, default=None):
            acked = hub.engine.channels[link.id].acked
            return hub.resume_link(self._token, agent, link.secret, acked)
        self.drop_idle(agent)
        limit, offers = lines.MAX_MESSAGE_BYTES, self.credentials.offers(agent)
        return await self.server.open_link(
            self._token, agent, self._name, limit, resumable=True, offers=offers
        )

    def _detached(self, agent: str) -> list[Link]:
        return [
            link
            for link in self._board.links.values()
            if (link.state, link.token, link.agent) == ("detached", self._token.name, agent)
            and link.client.startswith(NAME_PREFIX)
        ]

    async def watch(self, session: Session) -> AgentLink:
        """Be asked the questions of a live session. A stopped one stays stopped."""
        found = await self.get(session.agent, session)
        if is_live(self._board, session) and found.link.id not in session.watchers:
            await found.call("session/resume", {"sessionId": session.name, "cwd": session.cwd})
        return found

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
        if (found := self._open.get(agent)) and found.link.id not in self._busy():
            self._detach(agent)
        self.drop_idle(agent)

    def drop_idle(self, agent: str = "") -> None:
        """Quit the detached links that have no work: one agent's, or of all that were used."""
        busy = self._busy()
        for each in [agent] if agent else self._open:
            for link in self._detached(each):
                if link.id not in busy:
                    self.server.hub.leave(link)

    def _busy(self) -> set[int]:
        board = self._board
        asking = (r for r in board.requests.values() if r.method != "initialize")
        asked = {id for question in board.questions.values() for id in question.asked.values()}
        return {r.link for r in asking} | {held.link for held in board.held.values()} | asked


def is_live(board: Board, session: Session) -> bool:
    return session.run in board.runs and board.runs[session.run].state != "stopping"
