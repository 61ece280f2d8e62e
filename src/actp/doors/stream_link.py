"""A link that carries only side streams. It starts no agent, and is not in the journal."""

import asyncio
import secrets
import time

from aiohttp import web

from actp.doors.link import Handshake
from actp.errors import Refused
from actp.net.liveness import LinkLiveness
from actp.net.socket import Socket, offered_protocols
from actp.server.auth import Routes
from actp.server.context import Context, context, token_of
from actp.server.feature import Feature
from actp.server.streams import StreamLink, Streams
from actp.system.background import in_background
from actp.wire import codecs, websocket
from actp.wire.channel import Channel, Gap
from actp.wire.connection import TICK_SECONDS
from actp.wire.multiplexed import MultiplexedProtocol
from actp.wire.pieces import Progress
from actp.wire.websocket import Frame, Violation

routes = Routes()

SECRET_PREFIX = "streams-"  # keeps these apart from the secrets of links that have an agent
MAX_SECRET_CHARACTERS = 64
MAX_FRAME_BYTES = 1 << 20


def feature(server: Context) -> Feature:
    return Feature(routes=[routes], running=lambda: in_background(server.streams.keep_time()))


@routes.get("/actp/v1/streams")
async def streams_door(request: web.Request) -> web.StreamResponse:
    streams = context(request).streams
    handshake = Handshake(request.headers)
    name = codecs.StreamsCodec.name
    if name not in offered_protocols(request):
        raise Refused(426, "no_common_version", f"offer {name}")
    # A secret that we do not know is from before a restart. Its link goes on, with no streams.
    secret = handshake.link_id or SECRET_PREFIX + secrets.token_hex(16)
    fits = secret.isascii() and len(secret) <= MAX_SECRET_CHARACTERS
    if not fits or not secret.startswith(SECRET_PREFIX):
        raise Refused(410, "link_gone", "this is not a link for streams")
    link = streams.admit(token_of(request), secret, None)
    socket = Socket(MAX_FRAME_BYTES)
    port = _StreamPort(streams, link, socket)
    link.attach(port.flush, handshake.services)
    try:
        async with in_background(port.keep_time()):
            headers = {"Actp-Link-Id": secret, "Actp-Streams-Epoch": link.epoch}
            return await socket.serve(request, name, headers)
    finally:
        link.detach(port.flush)


class _StreamPort:
    """The server's end of such a link, for one socket's life."""

    def __init__(self, streams: Streams, link: StreamLink, socket: Socket) -> None:
        self._streams = streams
        self._link = link
        self._socket = socket
        now = time.monotonic()
        codec = codecs.StreamsCodec()
        self._protocol = MultiplexedProtocol(Channel(), codec, 0, now, link.end, Progress())
        self._liveness = LinkLiveness(self._protocol, now)
        socket.on_frames = self._receive
        socket.on_drained = self.flush

    def _receive(self, frames: list[Frame]) -> None:
        if not self._is_current():
            return
        try:
            data, controls = self._protocol.receive(frames, time.monotonic())
        except (Gap, Violation) as error:
            self._close("protocol_error", str(error), codecs.CLOSE_PROTOCOL)
            return
        if data:
            self._close("link_ended", "this link has no agent", codecs.CLOSE_ENDED)
        elif any(control.get("t") == "bye" for control in controls):
            self._streams.end(self._link, "link_ended", "the client has quit")
            self._socket.close(websocket.NORMAL)
        else:
            self.flush()

    def flush(self) -> None:
        if self._is_current() and self._socket.drained.is_set():
            self._socket.send(self._protocol.outgoing(time.monotonic()))

    async def keep_time(self) -> None:
        while self._is_current():
            self._liveness.heard(self._socket.heard_at)
            if not self._liveness.tick(time.monotonic()):
                self._socket.close(codecs.CLOSE_SILENT, "nothing was heard for too long")
                return
            self.flush()
            await asyncio.sleep(TICK_SECONDS)

    def _is_current(self) -> bool:
        """Closes the socket if the link has ended or has a newer one."""
        if self._link.ended:
            self._close(*self._link.ended, codecs.CLOSE_ENDED)
            return False
        if not self._link.is_attached_to(self.flush):
            self._socket.close(codecs.CLOSE_REPLACED, "a newer socket took this link")
            return False
        return True

    def _close(self, code: str, message: str, close_code: int) -> None:
        self._socket.send([codecs.control("error", code=code, message=message)])
        self._socket.close(close_code, message)
