"""One socket's bytes over NATS, which may drop any message but never reorders them.

The bytes are a side stream, as on a link, and each message holds one of its records. An end that
finds records missing, from a later one or a heartbeat, asks for them again. Each resend starts a
new round, and a request counts only for the round that it was made in: one loss, one resend.
"""

import asyncio
import logging
import struct
from collections.abc import Callable
from typing import cast

from actp.errors import StreamReset
from actp.fleet.bus import Bus
from actp.net.liveness import Liveness, Verdict
from actp.wire.connection import TICK_SECONDS
from actp.wire.streams import Multiplexer
from actp.wire.websocket import Violation

log = logging.getLogger(__name__)

GONE, RECORD, BEAT, AGAIN = range(3, 7)  # lower kinds are those of 0.2.0
HEAD = struct.Struct("!BIQQ")  # kind, round, the last record sent, ack
GONE_MESSAGE = HEAD.pack(GONE, 0, 0, 0)

BLOCK_BYTES = 128 << 10
ENVELOPE_BYTES = 256  # of NATS's limit, for our heads and the headers that it adds between accounts
IDLE_BEAT_SECONDS = 1.5
SILENCE_SECONDS = 30.0  # counted only while NATS is in reach
LINGER_SECONDS = 60.0  # for the socket to take the last bytes


class Stream(asyncio.Protocol):
    """Joins the socket whose protocol this is to the stream's other end."""

    def __init__(self, bus: Bus, subject: str, reply: str = "") -> None:
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.edit_first: Callable[[bytes], bytes] = _unchanged
        self._bus = bus
        self._subject = subject
        self._reply = reply
        self._multiplexer = Multiplexer(dials=bool(reply))
        self._channel = self._multiplexer.channel
        self._stream = self._multiplexer.open_agreed()
        self._transport: asyncio.Transport | None = None
        self._from_socket = bytearray()  # that the stream has no room for yet
        self._socket_full = False
        self._socket_lost = False
        self._round = 0
        self._age = 0.0  # seconds, counted in ticks; the clock of the two below
        self._sent_at = 0.0
        self._liveness = Liveness(self._age, silence=SILENCE_SECONDS)

    # From the socket

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.ended.done():
            transport.close()

    def data_received(self, data: bytes) -> None:
        self._from_socket += data
        self._flush()

    def connection_lost(self, error: Exception | None) -> None:
        self._socket_lost = True
        self.resume_writing()

    def pause_writing(self) -> None:
        self._socket_full = True

    def resume_writing(self) -> None:
        self._socket_full = False
        self._flush()

    # From NATS

    def receive(self, message: bytes) -> None:
        if len(message) < HEAD.size or self._transport is None or self.ended.done():
            return
        channel = self._channel
        self._liveness.heard(self._age)
        kind, their_round, seq, ack = HEAD.unpack_from(message)
        channel.acknowledge(ack)
        if kind < GONE:
            log.error("%s runs an older actp; upgrade gateways and hosts together", self._subject)
            self.end()
        elif kind == GONE:
            self.end()
        elif kind == AGAIN:
            if their_round == self._round:
                self._round += 1
                channel.rewind(ack)
        elif seq > channel.received + (kind == RECORD):
            self._send(AGAIN, their_round)
        elif kind == RECORD:
            try:
                self._multiplexer.receive(seq, message[HEAD.size :])
            except Violation:
                self.end()
        self._flush()

    def tick(self) -> None:
        """Call it every TICK_SECONDS."""
        self._age += TICK_SECONDS
        if self._bus.problem:
            self._liveness.heard(self._age)
        waiting = self._channel.sent > self._channel.acked or self._channel.owes_ack()
        if self._liveness.check(self._age) is Verdict.DEAD:
            self.end()
        elif waiting or self._age - self._sent_at >= IDLE_BEAT_SECONDS:
            self._send(BEAT, self._round)

    def end(self) -> None:
        if self.ended.done():
            return
        self._bus.send(self._subject, GONE_MESSAGE, self._reply)
        self.ended.set_result(None)
        if self._transport and not self._transport.is_closing():
            self._transport.close()
            if self._transport.get_write_buffer_size():
                asyncio.get_running_loop().call_later(LINGER_SECONDS, self._transport.abort)

    def _flush(self) -> None:
        if self.ended.done():
            return
        try:
            if self._write_to_socket():
                self._send_records()
                return
        except StreamReset:
            pass
        self.end()

    def _write_to_socket(self) -> bool:
        """Returns False at the end of the stream."""
        while self._transport and not self._socket_full and self._stream.readable:
            block = self._stream.read(BLOCK_BYTES)
            if not block:
                return False
            if not self._transport.is_closing():
                self._transport.write(self.edit_first(block))
            self.edit_first = _unchanged
        return True

    def _send_records(self) -> None:
        most = min(BLOCK_BYTES, self._bus.max_payload - ENVELOPE_BYTES)
        waiting = self._from_socket
        while True:
            if waiting:
                del waiting[: self._stream.write(waiting)]
            if self._socket_lost and not waiting:
                self._stream.write_eof()
            record = self._multiplexer.take(most)
            if record is None:
                break
            self._send(RECORD, self._round, record.data)
        if self._channel.ack_due:
            self._send(BEAT, self._round)
        if self._transport and not self._transport.is_closing():
            if waiting:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    def _send(self, kind: int, in_round: int, record: bytes = b"") -> None:
        self._sent_at = self._age
        head = HEAD.pack(kind, in_round, self._channel.sent, self._channel.ack())
        self._bus.send(self._subject, head + record, self._reply)


def _unchanged(block: bytes) -> bytes:
    return block


class Streams(dict[str, Stream]):
    """The open streams of one process, by their return address."""

    def add(self, name: str, stream: Stream) -> Stream:
        self[name] = stream
        stream.ended.add_done_callback(lambda _: self.pop(name, None))
        return stream

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for stream in list(self.values()):
                stream.tick()

    def end_all(self) -> None:
        for stream in list(self.values()):
            stream.end()
