"""actp's own door: a resumable link over a WebSocket, for bridges and native clients."""

import asyncio
import logging
import time

from aiohttp import web
from zlib_ng import zlib_ng

from actp.core.lifecycle import Caller
from actp.core.records import Link
from actp.errors import Refused
from actp.net.socket import Socket, offered_protocols
from actp.server.context import context, token_of
from actp.server.hub import Hub
from actp.wire import codecs, websocket
from actp.wire.channel import Gap
from actp.wire.connection import Connection
from actp.wire.jsontext import Json
from actp.wire.websocket import Frame, Violation

log = logging.getLogger(__name__)
routes = web.RouteTableDef()


@routes.get("/actp/v1/agents/{agent}/link")
async def link_door(request: web.Request) -> web.StreamResponse:
    server, token, agent = context(request), token_of(request), request.match_info["agent"]
    secret = request.headers.get("Actp-Link-Id", "")
    last_seq = request.headers.get("Actp-Last-Seq") or "0"
    if not (last_seq.isascii() and last_seq.isdigit() and len(last_seq) < 20):
        raise Refused(400, "bad_request", "Actp-Last-Seq must be a whole number")
    server.require_agent(token, agent)
    offered = offered_protocols(request)
    codec = next((kind(zlib_ng) for name, kind in codecs.CODECS.items() if name in offered), None)
    if codec is None:
        raise Refused(426, "no_common_version", f"offer one of: {', '.join(codecs.CODECS)}")
    listed = request.headers.get("Actp-Offer-Env", "") if codec.extra_controls else ""
    offers = set(listed.replace(",", " ").split())
    if secret:
        link = server.hub.resume_link(token, agent, secret, int(last_seq))
    else:
        client = request.headers.get("Actp-Client-Name", "")
        caller = Caller(token, agent, client, codec.max_message, offers=tuple(offers))
        link = await server.open_link(caller)
    socket = Socket(codecs.MAX_FRAME_BYTES)
    port = LinkPort(server.hub, link, socket, codec, int(last_seq) if secret else 0)
    if not secret and (unused := offers.difference(link.offers)):
        port.say(
            f"agent {agent} does not take {', '.join(sorted(unused))}, so that is not sent. "
            "Add it to the agent's `credentials` in the server's settings."
        )
    try:
        return await socket.serve(request, codec.name, port.greeting)
    finally:
        port.answer({})
        server.hub.detach(link, port)


class LinkPort:
    def __init__(self, hub: Hub, link: Link, socket: Socket, codec: codecs.Codec, ack: int) -> None:
        self._hub, self._link, self._socket = hub, link, socket
        channel = hub.channel(link)
        self._connection = Connection(channel, codec, ack, time.monotonic())
        self._asked: set[asyncio.Future[Json]] = set()
        self.greeting = {
            "Actp-Link-Id": link.secret,
            "Actp-Last-Seq": str(channel.ack()),
            "Actp-Prompt-Timeout": str(int(hub.rules.server.prompt_timeout)),
        }
        socket.on_frames = self._receive
        hub.ports[link.id] = self
        hub.flush(link.id)

    def _receive(self, frames: list[Frame]) -> None:
        try:
            data, controls = self._connection.receive(frames)
        except Gap as gap:
            return self._drop("sequence_gap", str(gap), codecs.CLOSE_PROTOCOL)
        except Violation as violation:
            return self._drop("protocol_error", str(violation), codecs.CLOSE_PROTOCOL)
        if data:
            self._hub.receive_soon(self._link, data)
        # After lines alone, their commit flushes. Any other frame may have been a ping or an ack.
        if controls or len(frames) > 1 or not data:
            self._hub.flush(self._link.id)
        for control in controls:
            if control.get("t") == "bye":
                self._hub.leave(self._link)
            elif control.get("t") == "credentials" and isinstance(control.get("values"), dict):
                self.answer(control["values"])
        return None

    def say(self, words: str) -> None:
        if self._connection.codec.extra_controls:
            self._socket.send([codecs.control("status", message=words)])

    async def credentials(self, names: list[str]) -> dict[str, str]:
        """Nothing, and at once, from a client that offered none or whose socket is lost."""
        if not self._link.offers:
            return {}
        answer: asyncio.Future[Json] = asyncio.Future()
        self._asked.add(answer)
        self._socket.send([codecs.control("credentials", names=names)])
        try:
            return await answer
        finally:
            self._asked.discard(answer)

    def answer(self, values: Json) -> None:
        for asked in self._asked:
            if not asked.done():
                asked.set_result(values)

    def flush(self) -> None:
        # A client that acks without reading must not fill our memory.
        if self._socket.drained.is_set():
            self._socket.send(self._connection.outgoing(time.monotonic()))
        else:
            self._socket.on_drained = lambda: self._hub.flush(self._link.id)

    def tick(self) -> None:
        now = time.monotonic()
        # While the disk is full we do not read, so the silence is ours.
        self._connection.heard_at = self._socket.heard_at if self._hub.writable.is_set() else now
        if self._connection.tick(now):
            self.flush()
        else:
            self._drop("", "nothing was heard for too long", codecs.CLOSE_SILENT)

    def pause(self, paused: bool) -> None:
        self._socket.pause(paused)

    def end(self, code: str, message: str) -> None:
        if code == "replaced":
            self._close("", message, codecs.CLOSE_REPLACED)
        else:
            self._close(code, message, codecs.CLOSE_ENDED if code else websocket.NORMAL)

    def _drop(self, code: str, message: str, close_code: int) -> None:
        """Give up this socket. The link can be resumed."""
        log.info("link %s: dropping its socket: %s", self._link.label, message)
        self._close(code, message, close_code)
        self._hub.detach(self._link, self)

    def _close(self, code: str, message: str, close_code: int) -> None:
        if code:
            self._socket.send([codecs.control("error", code=code, message=message)])
        self._socket.close(close_code, message)
