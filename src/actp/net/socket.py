"""A WebSocket on the event loop, as callbacks: no task or queue lies between it and its owner."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Protocol, cast

from aiohttp import web

from actp.errors import Refused
from actp.net.probes import Probes
from actp.wire import websocket
from actp.wire.websocket import CLOSE, PING, PONG, Frame, Violation

CLOSE_SECONDS = 2.0  # for the other end to read our last frames and answer
DOWNLOAD_SECONDS = 20.0  # the same, from each sign that it is still reading long output
TURN_BYTES = 32 << 10  # of frames handled in one turn of the event loop, besides one long frame


def offered_protocols(request: web.Request) -> list[str]:
    """Raises Refused if `request` does not ask for a WebSocket."""
    if not web.WebSocketResponse().can_prepare(_without_protocols(request)).ok:
        raise Refused(426, "upgrade_required", "this path takes only a WebSocket")
    listed = ",".join(request.headers.getall("Sec-WebSocket-Protocol", []))
    return [name.strip() for name in listed.split(",") if name.strip()]


def _without_protocols(request: web.Request) -> web.Request:
    """aiohttp logs the protocols that it cannot match, and a browser's token can be among them."""
    headers = request.headers.copy()
    headers.popall("Sec-WebSocket-Protocol", None)
    return request.clone(headers=headers)


class FrameSocket(Protocol):
    """What the owner of a WebSocket uses of it. A simulation supplies one of its own."""

    heard_at: float  # when the last byte arrived
    drained: asyncio.Event  # clear while the other end is behind in reading
    on_frames: Callable[[list[Frame]], None]
    on_drained: Callable[[], None]

    def send(self, frames: list[Frame]) -> None: ...

    def close(self, code: int, reason: str = "") -> None: ...

    def pause(self, paused: bool) -> None: ...


class Socket(asyncio.Protocol):
    """Set `on_frames`, then `await serve(...)`. What is sent earlier follows the handshake.

    Pass `probes` for a client that sends no heartbeats of its own.
    """

    def __init__(self, limit: int, *, masks: bool = False, probes: bool = False) -> None:
        self._probes = Probes() if probes else None
        self._progress_at = 0.0  # when it was closed, or a probe was last answered
        self._unread = b""  # received, and left for a later turn of the event loop
        self._next_turn: asyncio.Handle | None = None
        self._paused = False  # by the owner
        self._disconnected = False
        self._masks = masks  # the end that dials must
        self._clear_callbacks()
        self.heard_at = time.monotonic()
        self.drained = asyncio.Event()  # clear while the other end is behind
        self.drained.set()
        self._reader = websocket.Reader(limit, masked=not self._masks)
        self._transport: asyncio.Transport | None = None
        self._http: asyncio.BaseProtocol | None = None
        self._early: list[Frame] = []
        self._closing = False
        self._lost = asyncio.Event()

    def _clear_callbacks(self) -> None:
        self.on_frames: Callable[[list[Frame]], None] = lambda frames: None
        self.on_drained: Callable[[], None] = lambda: None
        self.on_pong: Callable[[bytes], None] = lambda payload: None

    async def serve(
        self, request: web.Request, protocol: str = "", headers: Mapping[str, str] = {}
    ) -> web.StreamResponse:
        """Complete the handshake, and return when the socket is gone."""
        response = web.WebSocketResponse(compress=False)
        response.headers.update(headers)
        if protocol:
            response.headers["Sec-WebSocket-Protocol"] = protocol
        transport = request.transport
        try:
            await response.prepare(_without_protocols(request))
        except ConnectionError:
            self.connection_lost(None)
            return web.Response(status=400)
        if transport and not transport.is_closing():
            self._http = transport.get_protocol()
            self.take_over(transport)
            await self._lost.wait()
        else:
            self.connection_lost(None)
        return response

    def take_over(self, transport: asyncio.Transport) -> None:
        """Starts on a transport whose handshake is complete."""
        self._transport = transport
        transport.set_protocol(self)
        transport.write(self._encode(self._early))
        self._early = []
        if self._paused:
            self._regulate()

    def _encode(self, frames: list[Frame]) -> bytes:
        if self._probes:
            return self._probes.encode(frames)
        return websocket.encode(frames, masked=self._masks)

    def send(self, frames: list[Frame]) -> None:
        if self._closing or not frames:
            return
        if self._transport is None:
            self._early += frames
        elif not self._transport.is_closing():
            self._transport.write(self._encode(frames))

    def close(self, code: int, reason: str = "") -> None:
        self.send([websocket.close(code, reason)])
        self._closing = True
        self.pause(False)
        self._progress_at = time.monotonic()
        asyncio.get_running_loop().call_later(CLOSE_SECONDS, self._abort_unless_downloading)

    def _abort_unless_downloading(self) -> None:
        had_long_output = self._probes and self._probes.sent and not self._disconnected
        if had_long_output and time.monotonic() - self._progress_at < DOWNLOAD_SECONDS:
            asyncio.get_running_loop().call_later(CLOSE_SECONDS, self._abort_unless_downloading)
        else:
            self.abort()

    def abort(self) -> None:
        self._unread = b""
        if self._disconnected:
            self.connection_lost(None)
        elif self._transport:
            self._transport.abort()

    def pause(self, paused: bool) -> None:
        self.heard_at = time.monotonic()
        self._paused = paused
        self._regulate()

    def _regulate(self) -> None:
        """Read from the transport only when all that was read is handled, and more is wanted."""
        if self._unread and not self._paused and not self._next_turn:
            self._next_turn = asyncio.get_running_loop().call_soon(self._take_turn)
        if self._transport and not self._transport.is_closing():
            if self._paused or self._unread:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        if not self._unread and (len(data) <= TURN_BYTES or len(data) <= self._reader.missing):
            self._feed(data)
            return
        self._unread += data
        if not self._next_turn:
            self._take_turn()

    def _take_turn(self) -> None:
        self._next_turn = None
        if not self._paused:
            size = self._reader.missing + TURN_BYTES
            data = self._unread[:size]
            self._unread = self._unread[size:]
            try:
                self._feed(data)
            except Exception:
                self.abort()  # as the transport does after a fault in `data_received`
                raise
        self._regulate()
        if self._disconnected:
            self.connection_lost(None)

    def _feed(self, data: bytes) -> None:
        try:
            frames = self._reader.feed(data)
        except Violation as violation:
            self._fail(violation)
            return
        messages = [frame for frame in frames if frame[0] < CLOSE]
        if messages and not self._closing:
            self.on_frames(messages)
        if len(messages) < len(frames):
            self._handle_controls(frames)

    def _fail(self, violation: Violation) -> None:
        if not self._closing:
            self.close(violation.code, str(violation))
        # Its answer cannot be read any more. Closing outright could lose our frame to a reset.
        if self._transport and not self._transport.is_closing() and self._transport.can_write_eof():
            self._transport.write_eof()

    def _handle_controls(self, frames: list[Frame]) -> None:
        if self.drained.is_set():
            self.send([(PONG, payload) for opcode, payload in frames if opcode == PING])
        for opcode, payload in frames:
            if opcode == PONG:
                if self._probes and self._probes.shows_progress(payload):
                    self._progress_at = time.monotonic()
                self.on_pong(payload)
            elif opcode == CLOSE:
                self.send([websocket.close_reply(payload)])
                self._closing = True
                cast(asyncio.Transport, self._transport).close()

    def pause_writing(self) -> None:
        self.drained.clear()

    def resume_writing(self) -> None:
        self.drained.set()
        asyncio.get_running_loop().call_soon(self.on_drained)

    def connection_lost(self, error: Exception | None) -> None:
        self._disconnected = True
        self.drained.set()
        if self._unread or self._lost.is_set():
            return  # the last turn calls this again
        # In a cycle with its owner, a compressor's memory would wait for a rare full collection.
        self._clear_callbacks()
        self._closing = True
        self._lost.set()
        if self._http:
            self._http.connection_lost(error)
