"""One WebSocket: JSON-RPC, the two ways to begin, and noticing that the other end is gone."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack, nullcontext, suppress
from typing import Any

from aiohttp import web

from actp import __version__
from actp.config.tokens import Token
from actp.core import events
from actp.doors import viewers
from actp.doors.ahp import folders, methods, protocol
from actp.doors.ahp.client import Client
from actp.doors.ahp.protocol import field
from actp.doors.ahp.view import View
from actp.errors import Refused
from actp.net.liveness import Liveness, Verdict
from actp.net.socket import Socket
from actp.server.context import Context
from actp.wire import lines, rpc, websocket
from actp.wire.jsontext import Json, value
from actp.wire.rpc import Message, RpcError

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0  # between checks for what no event announces, such as a removed session
PING_SECONDS = 20.0  # of silence
SILENCE_SECONDS = 60.0
RECONNECT_SECONDS = 120.0  # for which a client is remembered after its socket is lost
MAX_REMEMBERED = 64  # clients with no socket
MAX_IN_FLIGHT = 1000  # of one client's messages
_LIST_CHANGES = (events.TurnEnded, events.SessionOpened, events.PermissionAnswered)


class Host:
    """The connections of one server, by token and client id: the open ones, and the lately lost."""

    def __init__(self) -> None:
        self.connections: dict[tuple[str, str], AhpConnection] = {}
        self._lost: dict[AhpConnection, asyncio.TimerHandle] = {}

    def observe(self, event: events.Event) -> None:
        if not isinstance(event, _LIST_CHANGES):
            return
        session = event.session if isinstance(event, events.TurnEnded) else None
        for connection in self.connections.values():
            if connection.client:
                connection.client.relist(session)

    def remember(self, connection: "AhpConnection") -> None:
        loop = asyncio.get_running_loop()
        self._lost[connection] = loop.call_later(RECONNECT_SECONDS, self.forget, connection.key)
        if len(self._lost) > MAX_REMEMBERED:
            self.forget(next(iter(self._lost)).key)

    def take(self, key: tuple[str, str]) -> Client | None:
        """The client of that key, taken from the socket that had it."""
        if older := self.connections.get(key):
            older.close(websocket.NORMAL, "a newer socket took this client")
            self._lost.pop(self.connections.pop(key)).cancel()
        return older.client if older else None

    def forget(self, key: tuple[str, str]) -> None:
        if client := self.take(key):
            client.drop_views()


class AhpConnection:
    def __init__(self, server: Context, host: Host, token: Token) -> None:
        self.client: Client | None = None
        self.key = token.hash, ""
        self._server = server
        self._host = host
        self._token = token
        self._socket = Socket(lines.MAX_MESSAGE_BYTES, probes=True)
        self._socket.on_frames = self._receive
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_order = asyncio.Lock()
        self._using_thread = asyncio.Lock()  # so that a client takes one thread at a time
        self._closed = False

    async def serve(self, request: web.Request) -> web.StreamResponse:
        self._spawn(self._poll())
        try:
            return await self._socket.serve(request)
        finally:
            self._stop()

    def close(self, code: int, reason: str) -> None:
        if not self._closed:
            self._stop()
            self._socket.close(code, reason)

    def _stop(self) -> None:
        if self._closed:
            return
        self._closed = True
        for task in self._tasks:
            task.cancel()
        if self.client:
            self.client.out.flush()
            self.client.links.detach()
            self._host.remember(self)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("the AHP door failed, and drops its client's socket", exc_info=error)
            self.close(websocket.INTERNAL_ERROR, "actp failed; its log has the cause")
            self._host.forget(self.key)  # its state may be half changed

    def _check_token(self) -> bool:
        in_force = self._server.rules.tokens
        if not viewers.is_in_force(self._token, in_force, time.time()):
            self.close(websocket.POLICY_VIOLATION, "the token was revoked or has expired")
        elif self.client:
            self.client.links.token = in_force[self._token.name]
        return not self._closed

    async def _poll(self) -> None:
        """Checks the token, the socket and the client's sessions at intervals."""
        liveness = Liveness(time.monotonic(), silence=SILENCE_SECONDS, ping_after=PING_SECONDS)
        while self._check_token():
            liveness.heard(self._socket.heard_at)
            verdict = liveness.check(time.monotonic())
            if verdict is Verdict.DEAD:
                self.close(websocket.GOING_AWAY, "nothing was heard for too long")
            elif verdict is Verdict.PING:
                self._socket.send([(websocket.PING, b"")])
            if self.client:
                self.client.poll()
            await asyncio.sleep(POLL_SECONDS)

    # Messages

    def _receive(self, frames: list[websocket.Frame]) -> None:
        if len(self._tasks) + len(frames) > MAX_IN_FLIGHT:
            self.close(
                websocket.POLICY_VIOLATION, f"over {MAX_IN_FLIGHT} messages wait for an answer"
            )
        if not self._check_token():
            return
        for _, data in frames:
            self._spawn(self._answer(rpc.parse(data)))

    def _send(self, message: bytes) -> None:
        if self.client:
            self.client.out.send(message)
        else:
            self._socket.send([(websocket.TEXT, websocket.as_text(message))])

    async def _answer(self, message: Message | None) -> None:
        async with self._in_order:  # a client that does not read gets no more to read
            await self._socket.drained.wait()
            await asyncio.sleep(0)  # one message for each turn of the event loop
        if message is None:
            self._send(rpc.error(b"null", RpcError(rpc.PARSE_ERROR, "this is not JSON-RPC")))
            return
        error = None
        try:
            # No `await` lies between taking a snapshot and queueing it.
            result = await self._call(message.method, value(message.fields.get("params")))
        except RpcError as problem:
            error = problem
        except Refused as refusal:
            error = RpcError(rpc.INTERNAL_ERROR, str(refusal))
        if message.id and message.method:
            self._send(rpc.error(message.id, error) if error else rpc.result(message.id, result))
        if error and error.code == protocol.NO_VERSION:
            self.close(websocket.PROTOCOL_ERROR, "no common version")

    async def _call(self, method: str, params: object) -> object:
        begin = {"initialize": self._initialize, "reconnect": self._reconnect}.get(method)
        if method == "ping":
            return None
        if not begin and method not in methods.METHODS:
            raise RpcError(rpc.METHOD_NOT_FOUND, f"this host has no method {method}")
        if not isinstance(params, dict):
            raise protocol.invalid(f"the parameters of {method} must be an object")
        if begin and not self.client:
            return await begin(params)
        if self.client and not begin:
            async with self._using_thread if method in methods.USE_A_THREAD else nullcontext():
                return await methods.METHODS[method](self.client, params)
        raise RpcError(rpc.INVALID_REQUEST, "send `initialize` or `reconnect` first, and only once")

    # Beginning

    async def _initialize(self, params: Json) -> Json:
        version = protocol.choose_version(field(params, "protocolVersions", list[str]))
        id = protocol.chosen_id("clientId", field(params, "clientId", str))
        name = field(field(params, "clientInfo", dict, {}), "name", str, "client")
        wanted = _channels(params, "initialSubscriptions")
        self._host.forget((self._token.hash, id))
        client = self._begin(Client(self._server, self._token, id, name, self._socket))
        result = {
            "protocolVersion": version,
            "serverInfo": {"name": "actp", "version": __version__},
            "snapshots": await _snapshots(client, wanted),
            "serverSeq": client.out.seq,
        }
        self._spawn(client.follow(self._spawn))
        if workspaces := methods.workspaces(client):
            result["defaultDirectory"] = folders.uri_of(workspaces[0])
        return result

    async def _reconnect(self, params: Json) -> Json:
        id = field(params, "clientId", str)
        seen = field(params, "lastSeenServerSeq", int)
        wanted = _channels(params, "subscriptions")
        client = self._host.take((self._token.hash, id))
        if client is None:
            raise RpcError(protocol.NOT_FOUND, "this host does not know the client; initialize")
        client.out.socket = self._socket
        self._begin(client)
        client.channels &= set(wanted)
        missing = [c for c in wanted if c != protocol.ROOT and not client.find(c)]
        actions = client.out.replay(seen, client.channels)
        result: Json = {"type": "replay", "actions": actions, "missing": missing}
        if actions is None or set(wanted) - client.channels - set(missing):
            result = {"type": "snapshot", "snapshots": await _snapshots(client, wanted)}
        self._spawn(client.follow(self._spawn))
        return result

    def _begin(self, client: Client) -> Client:
        self.client = client
        self.key = (self._token.hash, client.id)
        self._host.connections[self.key] = self
        return client


def _channels(params: Json, name: str) -> list[str]:
    channels = field(params, name, list[str], [])
    if len(channels) > MAX_IN_FLIGHT:
        raise protocol.invalid(f"`{name}` may name {MAX_IN_FLIGHT} channels at most")
    return channels


async def _snapshots(client: Client, channels: list[str]) -> list[Json]:
    """Subscribe to those of `channels` that exist, all at one moment."""
    client.channels.clear()
    views: dict[str, View | None] = {}
    async with AsyncExitStack() as stack:
        for channel in channels:
            using = nullcontext() if channel == protocol.ROOT else client.using(channel)
            with suppress(RpcError):
                views[channel] = await stack.enter_async_context(using)
        return [client.subscribe(channel, view) for channel, view in views.items()]
