"""ACP's own WebSocket transport: one message a frame. A closed socket is a client that quit."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web

from actp.core.records import Link
from actp.doors.acp_messages import NO_BATCHES, client_name, is_batch, to_server, translation
from actp.net.liveness import Liveness, Verdict
from actp.net.socket import Socket, offered_protocols
from actp.server.auth import Routes
from actp.server.context import Context, context, token_of
from actp.server.feature import Feature
from actp.server.links import Caller
from actp.wire import acp, lines, rpc, websocket
from actp.wire.channel import Batch
from actp.wire.jsontext import dig, members
from actp.wire.translation import Translation
from actp.wire.websocket import PING, TEXT, Frame

routes = Routes()

PROTOCOL = "acp.v1"
TOKEN_PROTOCOL = "bearer."
PING_SECONDS = 20.0  # of silence before a ping
SILENCE_SECONDS = 40.0  # before the socket is dropped
ACPREMOTE_MESSAGE_BYTES = 1 << 20  # a longer message ends `acpremote mirror`'s connection


def protocol_token(request: web.Request) -> str:
    """A browser cannot set headers on a WebSocket, so it offers its token as a subprotocol."""
    names = ",".join(request.headers.getall("Sec-WebSocket-Protocol", [])).split(",")
    tokens = [name.strip() for name in names if name.strip().startswith(TOKEN_PROTOCOL)]
    return tokens[0].removeprefix(TOKEN_PROTOCOL) if tokens else ""


@routes.get("/acp/{agent}/ws", allow_head=False)
@routes.token_from(protocol_token)
async def acpremote_door(request: web.Request) -> web.StreamResponse:
    return await door(request, ACPREMOTE_MESSAGE_BYTES, offers_resume=False)


async def door(
    request: web.Request, max_message: int, *, offers_resume: bool = True
) -> web.StreamResponse:
    server = context(request)
    token = token_of(request)
    agent = request.match_info["agent"]
    server.links.require_agent(token, agent)
    offered_protocols(request)
    caller = Caller(token, agent, client_name(request), max_message, resumable=False)
    return await carry(request, await server.links.open(caller), offers_resume=offers_resume)


async def carry(
    request: web.Request, link: Link, *, offers_resume: bool = True
) -> web.StreamResponse:
    """Serve a link that was opened just now, until its socket is gone."""
    server = context(request)
    socket = Socket(lines.MAX_MESSAGE_BYTES, probes=True)
    port = FramePort(server, link, socket, translation(request), offers_resume)
    try:
        offered = offered_protocols(request)
        # A browser fails the handshake unless one of its subprotocols is chosen.
        known = PROTOCOL, TOKEN_PROTOCOL + protocol_token(request)
        protocol = next((name for name in known if name in offered), "")
        return await socket.serve(request, protocol, {"Acp-Connection-Id": link.secret})
    finally:
        server.hub.detach(link, port)


def feature(server: Context) -> Feature:
    return Feature(routes=[routes], running=partial(_running, server))


@asynccontextmanager
async def _running(server: Context) -> AsyncIterator[None]:
    try:
        yield
    finally:
        for port in list(server.hub.ports.values()):
            if isinstance(port, FramePort):
                server.hub.leave(port.link)


def _without_resume(line: bytes) -> bytes:
    """`acpremote mirror` passes on the offer of `session/resume`, but refuses the request. A client
    such as acpx then starts a new session, where it would have loaded the old one."""
    message = rpc.parse(line)
    result = members(message.fields.get("result")) if message else None
    agent = dig(result, "agentCapabilities")
    if message is None or result is None or dig(agent, "sessionCapabilities", "resume") is None:
        return line
    del agent["sessionCapabilities"]["resume"]
    return message.changed(result=result | {"agentCapabilities": agent})


class FramePort:
    """Nothing can be resent, so a line counts as acknowledged once the socket has it."""

    def __init__(
        self, server: Context, link: Link, socket: Socket, paths: Translation, offers_resume: bool
    ) -> None:
        self.link = link
        self._server = server
        self._hub = server.hub
        self._socket = socket
        self._paths = paths
        self._offers_resume = offers_resume
        self._channel = self._hub.channel(link)
        self._liveness = Liveness(
            time.monotonic(), silence=SILENCE_SECONDS, ping_after=PING_SECONDS
        )
        socket.on_frames = self._receive
        socket.on_drained = self._drained
        self._hub.ports[link.id] = self

    def _receive(self, frames: list[Frame]) -> None:
        onward = []
        for opcode, payload in frames:
            if opcode == TEXT and not is_batch(payload):
                onward.append(to_server(payload, self._paths))
            elif opcode == TEXT and self._socket.drained.is_set():
                self._socket.send([(TEXT, rpc.error(b"null", NO_BATCHES))])
        if onward and self._hub.ports.get(self.link.id) is self:
            batch = Batch(self._channel.received + 1, len(onward), lines.join(onward))
            self._hub.receive_soon(self.link, self._channel.accept(batch))

    def _drained(self) -> None:
        self._socket.heard_at = time.monotonic()  # it reads, though our ping may still be queued
        self._hub.flush(self.link.id)

    def flush(self) -> None:
        channel = self._channel
        limit = self.link.max_message
        while self._socket.drained.is_set() and (batch := channel.take()):
            texts = self._paths.to_client(lines.split(websocket.as_text(batch.data)))
            if not self._offers_resume and b'"sessionCapabilities"' in batch.data:
                texts = list(map(_without_resume, texts))
            if len(batch.data) > limit:
                texts = [
                    line if len(line) <= limit else acp.stand_in(line, limit) for line in texts
                ]
            self._socket.send([(TEXT, line) for line in texts])
        channel.acknowledge(channel.sent)
        if channel.sent < channel.queued and self._socket.drained.is_set():
            # A window at a time, so that a long backlog does not keep the loop to itself.
            asyncio.get_running_loop().call_soon(self._hub.flush, self.link.id)

    def tick(self) -> None:
        now = time.monotonic()
        # While the disk is full we do not read, so the silence is ours.
        self._liveness.heard(self._socket.heard_at if self._hub.writable.is_set() else now)
        verdict = self._liveness.check(now)
        if verdict is Verdict.DEAD:
            self._socket.abort()
        elif verdict is Verdict.PING:
            self._socket.send([(PING, b"")])

    def pause(self, paused: bool) -> None:
        self._socket.pause(paused)

    def end(self, code: str, message: str) -> None:
        if self._server.ending.done():
            self._socket.close(websocket.GOING_AWAY, "the server is stopping")
        elif code == "agent_exited":
            self._socket.close(websocket.INTERNAL_ERROR, message)
        else:
            self._socket.close(websocket.POLICY_VIOLATION if code else websocket.NORMAL, message)
