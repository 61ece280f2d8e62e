"""A peer's channel on one socket, after the handshake."""

import asyncio
import logging
import time
from contextlib import suppress

from actp.errors import Refused
from actp.net.liveness import LINK_SILENCE_SECONDS, LinkLiveness, Liveness, Verdict
from actp.net.socket import Socket
from actp.peer import frames, tasks
from actp.peer.commits import JOURNAL_ERRORS
from actp.peer.node import Node, Peer
from actp.wire import codecs, lines, websocket
from actp.wire.channel import Batch, Gap
from actp.wire.connection import LinkProtocol
from actp.wire.websocket import PING, TEXT, Frame, Violation

log = logging.getLogger(__name__)

ACK_DELAY_SECONDS = 0.02  # one ack then serves many messages
COALESCE_SECONDS = 0.002  # the pause after a frame, for each of its lines: longer for a busy sender
MAX_COALESCE_SECONDS = 0.01
PING_SECONDS = 10.0
PLAIN_WINDOW_LINES = 1000  # the original drops repeats among its last 2000 messages
MIN_LINE_BYTES = 64  # every frame's envelope is longer
# A batch is cut at the first line end past FRAME_BYTES.
MAX_FRAME_BYTES = 2 * (codecs.BatchCodec.FRAME_BYTES + frames.MAX_MESSAGE_BYTES)


class _Carrier:
    def __init__(self, node: Node, peer: Peer, socket: Socket) -> None:
        self._node = node
        self._peer = peer
        self._socket = socket
        self._coalescing = False

    def drop(self) -> None:
        if self._peer.carrier is self:
            self._peer.carrier = None
        self._socket.on_frames = lambda frames: None
        self._socket.abort()

    def flush(self) -> None:
        if self._peer.carrier is self:
            try:
                self._socket.send(self._outgoing())
            except JOURNAL_ERRORS as error:
                self._node.fail(error)
        self._peer.outbox.forget(self._peer.channel.queued)  # the rest waits on the disk

    def flush_soon(self) -> None:
        """Flushes now, or after a short pause if it just did, so that more lines share a frame."""
        channel = self._peer.channel
        if not self._coalescing:
            before = channel.sent
            self.flush()
            if count := channel.sent - before:
                self._coalescing = True
                pause = min(count * COALESCE_SECONDS, MAX_COALESCE_SECONDS)
                asyncio.get_running_loop().call_later(pause, self._end_coalescing)

    def _end_coalescing(self) -> None:
        self._coalescing = False
        self.flush_soon()

    def tick(self) -> None:
        raise NotImplementedError

    def _outgoing(self) -> list[Frame]:
        raise NotImplementedError

    def _take(self, received: list[bytes]) -> None:
        # A transaction that fails drops this socket, so there is nobody to refuse.
        with suppress(Refused), self._node.transaction():
            self._node.mark_dirty(self._peer)
            tasks.receive(self._node, self._peer, received)

    def _warn_full(self) -> None:
        log.warning(
            "%s messages from %s are unread; no more are taken until GET /recv has taken some",
            f"{self._peer.unhandled:,}",
            self._peer.id,
        )


class _PausableCodec(codecs.BatchCodec):
    """While paused, passes acks and heartbeats but drops lines. The peer sends those again."""

    paused = False

    def decode(self, opcode: int, payload: bytes) -> codecs.Decoded:
        ack, content = super().decode(opcode, payload)
        if not isinstance(content, Batch):
            return ack, content
        # A few compressed bytes can hold millions of lines, which would hold the node up.
        if not content.count * MIN_LINE_BYTES <= len(content.data) <= MAX_FRAME_BYTES:
            raise Violation("a batch holds more than a node would send")
        return ack, None if self.paused else content


class AckedCarrier(_Carrier):
    """Connects to another actp node, with the frames that a bridge and its server use."""

    def __init__(self, node: Node, peer: Peer, socket: Socket, their_ack: int) -> None:
        super().__init__(node, peer, socket)
        self._codec = _PausableCodec()
        self._protocol = LinkProtocol(peer.channel, self._codec, their_ack, time.monotonic())
        self._liveness = LinkLiveness(self._protocol, time.monotonic())
        self._ack_scheduled = False

    def receive(self, received: list[Frame]) -> None:
        if self._node.is_full(self._peer) and not self._codec.paused:
            self._codec.paused = True
            self._warn_full()
        try:
            data, _ = self._protocol.receive(received)
        except (Gap, Violation) as error:
            log.warning("dropping the connection to %s: %s", self._peer.id, error)
            self.drop()
            return
        if data:
            self._take(lines.split(data))
        else:
            self.flush()

    def flush_soon(self) -> None:
        super().flush_soon()
        if self._peer.channel.owes_ack() and not self._ack_scheduled:
            self._ack_scheduled = True
            asyncio.get_running_loop().call_later(ACK_DELAY_SECONDS, self._acknowledge)

    def _acknowledge(self) -> None:
        self._ack_scheduled = False
        if self._peer.carrier is self:
            self._socket.send([codecs.control("ack", ack=self._peer.channel.ack())])

    def _outgoing(self) -> list[Frame]:
        return self._protocol.outgoing(time.monotonic())

    def tick(self) -> None:
        self._liveness.heard(self._socket.heard_at)
        alive = self._liveness.tick(time.monotonic(), awaiting_reply=self._peer.waiting > 0)
        if not alive or (self._codec.paused and not self._node.is_full(self._peer)):
            self.drop()  # the next socket brings again the lines that were dropped
        self.flush()


class PlainCarrier(_Carrier):
    """Connects to a node without acks, and sends only the frames that such a node knows.

    A WebSocket ping follows each burst. Its pong shows that the burst arrived, though not that it
    was stored; what has no pong is sent again if the socket drops.
    """

    def __init__(self, node: Node, peer: Peer, socket: Socket) -> None:
        super().__init__(node, peer, socket)
        peer.channel.rewind(0)
        socket.on_pong = self._on_pong
        self._pinged_at = time.monotonic()
        self._liveness = Liveness(time.monotonic(), silence=LINK_SILENCE_SECONDS)
        self._paused = False

    def receive(self, received: list[Frame]) -> None:
        self._take([payload for opcode, payload in received if opcode == TEXT])
        if self._node.is_full(self._peer) and not self._paused:
            self._paused = True
            self._socket.pause(True)
            self._warn_full()

    def _on_pong(self, payload: bytes) -> None:
        if payload.isdigit() and self._peer.carrier is self:
            self._peer.channel.acknowledge(int(payload))
            self.flush()

    def _outgoing(self) -> list[Frame]:
        channel = self._peer.channel
        now = time.monotonic()
        burst: list[Frame] = []
        while batch := channel.take(PLAIN_WINDOW_LINES):
            burst += [(TEXT, websocket.as_text(line)) for line in lines.split(batch.data)]
        if burst or now - self._pinged_at >= PING_SECONDS:
            self._pinged_at = now
            burst.append((PING, b"%d" % channel.sent))
        return burst

    def tick(self) -> None:
        self._liveness.heard(self._socket.heard_at)
        if self._paused:
            self._paused = self._node.is_full(self._peer)
            self._socket.pause(self._paused)
        elif self._liveness.check(time.monotonic()) is Verdict.DEAD:
            self.drop()
        self.flush()
