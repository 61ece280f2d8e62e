"""A host's end of the bus.

Each stream becomes one connection to a second copy of the server's own application, so every door
and route works as it does on the server's port. Nothing listens for that copy, and only there does
a request get a token without showing one.
"""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from aiohttp import web

from actp import __version__
from actp.config.fleet import FleetToken, load_membership, save_membership
from actp.config.schema import Fleet, Token
from actp.config.values import FLEET_PREFIX
from actp.errors import ActpError, Refused
from actp.fleet.bus import DATA, OPEN, REPORT, Bus, Msg, address
from actp.fleet.store import Store
from actp.fleet.stream import GONE_MESSAGE, Stream, Streams
from actp.net.http import Handler
from actp.server.app import make_app
from actp.server.context import TOKEN, Context
from actp.server.feature import Feature
from actp.system.background import in_background
from actp.wire.jsontext import Json, encode

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 0.5  # between looks at the fleet's tokens, and between claims to this host's name


class Member:
    """Raises ActpError for settings that cannot work."""

    def __init__(self, server: Context, settings: Fleet, doors: list[Feature]) -> None:
        self._server = server
        self._name = settings.name
        self._membership = load_membership(server.settings)
        save_membership(server.settings, self._membership)
        self._saved = self._membership.tokens
        self._entries: dict[str, FleetToken] = {}  # the fleet's tokens, when last looked at
        self._ours: dict[str, Token] = {}  # those for this host, as it knows them
        self._bus = Bus(settings, address(settings.name), self._receive)
        self._store = Store(self._bus)
        self._streams = Streams()
        self._opening: dict[str, asyncio.Task[None]] = {}
        self._callers: dict[web.RequestHandler, str] = {}  # the name of each connection's token
        self._problems: dict[object, str] = {}  # by chore
        self._name_clash = ""
        app = make_app(server, doors)
        app.middlewares.insert(1, self._identify)  # inside the one that words refusals
        app.on_response_prepare.append(_close_afterwards)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._server.status.add("fleet", self._describe)
        async with AsyncExitStack() as stack:
            await self._runner.setup()
            stack.push_async_callback(self._runner.cleanup)
            await stack.enter_async_context(self._bus.reconnecting())
            stack.callback(self._streams.end_all)
            # Each on its own, so that no other wait can hold up a revocation.
            chores = self._refresh_tokens, self._save_tokens, self._claim_name
            for work in (self._streams.keep_time(), *map(self._repeat, chores)):
                await stack.enter_async_context(in_background(work))
            yield

    def _describe(self) -> Json:
        problem = self._bus.problem or next(iter(self._problems.values()), self._name_clash)
        return {"name": self._name, "problem": problem or None}

    # The fleet's records

    async def _repeat(self, chore: Callable[[], Awaitable[None]]) -> None:
        await self._bus.first_attempt()
        while True:
            try:
                await chore()
                self._problems.pop(chore, None)
            except ActpError as error:
                if not self._bus.problem and str(error) not in self._problems.values():
                    log.warning("%s", error)
                self._problems[chore] = str(error)
            await asyncio.sleep(FOLLOW_SECONDS)

    async def _claim_name(self) -> None:
        if await self._store.hosts.put(self._name, self._membership.machine):
            log.info("fleet: joined as %s", self._name)
            self._name_clash = ""

    async def _refresh_tokens(self) -> None:
        """Raises Refused, and then the tokens stay as they were."""
        entries = await self._store.tokens.refresh()
        if entries != self._entries:
            ours = [t.on_host() for t in entries.values() if t.may_reach(self._name)]
            self._entries = dict(entries)
            self._ours = {token.name: token for token in ours}
        rules = self._server.rules
        wanted = self._ours if rules.server.fleet else {}
        self._membership.tokens = wanted
        with suppress(ActpError):  # a full disk stops no revocation; the chore reports and retries
            await self._save_tokens()
        tokens = {k: t for k, t in rules.tokens.items() if not k.startswith(FLEET_PREFIX)} | wanted
        if tokens != rules.tokens:
            self._server.control.set_tokens(tokens)

    async def _save_tokens(self) -> None:
        """A restart reads them from the disk, and ends the links of any that it misses."""
        if self._saved != self._membership.tokens:
            save_membership(self._server.settings, self._membership)
            self._saved = self._membership.tokens

    # Gateways

    def _receive(self, message: Msg) -> None:
        *_, machine, verb = message.subject.split(".")
        name = message.reply
        if not name.startswith(f"actp.from.{self._name}."):
            return
        if machine != self._membership.machine:
            self._report_name_clash()
        elif verb == DATA and name in self._streams:
            self._streams[name].receive(message.data)
        elif verb == DATA and message.data != GONE_MESSAGE:
            self._bus.send(name, GONE_MESSAGE)
        elif verb == REPORT:
            self._bus.send(name, encode(self._report()))
        elif verb == OPEN and name not in self._opening:
            self._opening[name] = asyncio.create_task(self._open(name, message.data))
            self._opening[name].add_done_callback(lambda _: self._opening.pop(name))

    def _report_name_clash(self) -> None:
        if not self._name_clash:
            self._name_clash = (
                f"another machine has the name {self._name} in this fleet. Choose another; or, "
                f"if that machine is gone, run `actp fleet remove {self._name}`."
            )
            log.error("fleet: %s", self._name_clash)

    def _report(self) -> Json:
        sessions = self._server.sessions
        return {
            "version": __version__,
            "agents": [agent.id for agent in self._server.settings.agents],
            "workspaces": [space.name for space in self._server.settings.workspaces],
            "links": sum(link.state == "attached" for link in self._server.links.all()),
            "turns": sum(sessions.is_working(session) for session in sessions.live(None)),
        }

    async def _open(self, name: str, token: bytes) -> None:
        """A gateway asks until it is answered, so a host that cannot check the token is silent."""
        with suppress(Refused):
            if name not in self._streams:
                await self._refresh_tokens()
                assert self._runner.server
                handler = self._runner.server()
                stream = Stream(self._bus, name)
                self._callers[handler] = FLEET_PREFIX + token.decode(errors="replace")
                stream.ended.add_done_callback(lambda _: self._callers.pop(handler, None))
                loop = asyncio.get_running_loop()
                ours, theirs = socket.socketpair()
                await loop.connect_accepted_socket(lambda: handler, theirs)
                await loop.connect_accepted_socket(lambda: stream, ours)
                self._streams.add(name, stream)
            self._bus.send(name, b"{}")

    @web.middleware
    async def _identify(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # Taken once: behind a proxy, a connection's next request may be somebody else's.
        token = self._server.rules.tokens.get(self._callers.pop(request.protocol, ""))
        if token is None:
            raise Refused(401, "unauthorized", "missing or invalid token")
        request[TOKEN] = token
        return await handler(request)


async def _close_afterwards(request: web.Request, response: web.StreamResponse) -> None:
    if response.status != 101:
        response.headers["Connection"] = "close"
        response.force_close()
