"""One socket's bytes over NATS, which may drop any message but never reorders them.

Bytes travel in numbered blocks on a channel. An end that finds blocks missing, from a later block
or a heartbeat, asks for them again. Each resend starts a new round, and a request counts only for
the round in which it was made, so one loss causes one resend. A block is acknowledged once the
socket has room for more, which makes the window the back-pressure. An empty block ends the stream.
"""

import asyncio
import struct
from collections.abc import Callable
from typing import cast

from actp.fleet.bus import Bus
from actp.net.liveness import Liveness, Verdict
from actp.wire.channel import Batch, Channel
from actp.wire.connection import TICK_SECONDS

BLOCK, BEAT, AGAIN, GONE = range(4)
HEAD = struct.Struct("!BIQQ")  # kind, round, the last block sent, ack
GONE_MESSAGE = HEAD.pack(GONE, 0, 0, 0)

BLOCK_BYTES = 128 << 10
ENVELOPE_BYTES = 256  # of NATS's limit, for our head and the headers that it adds between accounts
WINDOW_BYTES = 1 << 20  # small, since NATS cuts off a reader that is 64 MiB behind
IDLE_BEAT_SECONDS = 1.5
SILENCE_SECONDS = 30.0  # counted only while NATS is in reach
LINGER_SECONDS = 60.0  # for the socket to take the last bytes


class Stream(asyncio.Protocol):
    """Joins the socket whose protocol this is to the stream's other end."""

    def __init__(self, bus: Bus, subject: str, reply: str = "") -> None:
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.edit_first: Callable[[bytes], bytes] = lambda block: block
        self._bus = bus
        self._subject = subject
        self._reply = reply
        self._channel = Channel()
        self._transport: asyncio.Transport | None = None
        self._round = 0
        self._socket_full = False
        self._age = 0.0  # seconds, counted in ticks; the clock of the two below
        self._sent_at = 0.0
        self._liveness = Liveness(self._age, silence=SILENCE_SECONDS)

    # From the socket

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.ended.done():
            transport.close()

    def data_received(self, data: bytes) -> None:
        size = min(BLOCK_BYTES, self._bus.max_payload - ENVELOPE_BYTES)
        for start in range(0, len(data), size):
            self._queue(data[start : start + size])
        self._flush()

    def connection_lost(self, error: Exception | None) -> None:
        self._queue(b"")
        self.resume_writing()

    def pause_writing(self) -> None:
        self._socket_full = True

    def resume_writing(self) -> None:
        self._socket_full = False
        self._flush()

    # From NATS

    def receive(self, message: bytes) -> None:
        if len(message) < HEAD.size or self._transport is None or self.ended.done():
            return None
        channel = self._channel
        self._liveness.heard(self._age)
        kind, their_round, seq, ack = HEAD.unpack_from(message)
        channel.acknowledge(ack)
        if kind == GONE:
            return self.end()
        if kind == AGAIN:
            if their_round == self._round:
                self._round += 1
                channel.rewind(ack)
        elif seq > channel.received + (kind == BLOCK):
            self._send(AGAIN, their_round)
        elif kind == BLOCK and seq > channel.received:
            if not (block := channel.accept(Batch(seq, 1, message[HEAD.size :]))):
                return self.end()
            if not self._transport.is_closing():
                self._transport.write(self.edit_first(block) if seq == 1 else block)
        return self._flush()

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
        if not self.ended.done():
            self._bus.send(self._subject, GONE_MESSAGE, self._reply)
            self.ended.set_result(None)
            if self._transport and not self._transport.is_closing():
                self._transport.close()
                if self._transport.get_write_buffer_size():
                    asyncio.get_running_loop().call_later(LINGER_SECONDS, self._transport.abort)

    def _queue(self, block: bytes) -> None:
        self._channel.queued += 1  # a block counts as one line, whatever it holds
        self._channel.outbox.add(Batch(self._channel.queued, 1, block))

    def _flush(self) -> None:
        if self.ended.done():
            return
        channel = self._channel
        transport = self._transport
        if not self._socket_full:
            channel.settle()
        while channel.flight_bytes < WINDOW_BYTES and (batch := channel.take()):
            self._send(BLOCK, self._round, batch.data)
        if channel.ack_due:
            self._send(BEAT, self._round)
        if transport and not transport.is_closing():
            if channel.outbox.size >= WINDOW_BYTES:
                transport.pause_reading()
            else:
                transport.resume_reading()

    def _send(self, kind: int, in_round: int, block: bytes = b"") -> None:
        self._sent_at = self._age
        head = HEAD.pack(kind, in_round, self._channel.sent, self._channel.ack())
        self._bus.send(self._subject, head + block, self._reply)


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
