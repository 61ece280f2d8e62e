"""Two numbered streams of opaque lines, with acks, resend and a send window.

Each direction counts its lines from 1 for the channel's whole life, across any number of sockets.
A line is *received* when it has been accepted in order, and *settled* once its owner can no longer
lose it. Only settled lines are acknowledged, because the sender forgets a line on its ack.

No I/O, no clock. The keeper imports this, so it stays light.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import deque

from actp.wire import lines

WINDOW_BYTES = 4 << 20  # sending pauses with this much unacknowledged
ACK_AFTER_BYTES = 256 << 10  # well inside the window, so that a stream never waits for a timer
UNLIMITED = 1 << 62


class Gap(Exception):
    """Lines are missing. Drop the socket: resuming on a new one resends them."""


class Batch:
    """`count` newline-terminated lines, numbered from `seq`."""

    __slots__ = ("count", "data", "last", "seq")

    def __init__(self, seq: int, count: int, data: bytes) -> None:
        self.seq = seq
        self.count = count
        self.data = data
        self.last = seq + count - 1

    def cut(self, seq: int, most: int = UNLIMITED) -> Batch:
        """At most `most` of the lines from number `seq` on."""
        skip = seq - self.seq
        data = self.data
        if not skip and self.count <= most:
            return self
        if skip:
            data = data.split(b"\n", skip)[-1]
        count = self.count - skip
        if count > most:
            count = most
            surplus = data.split(b"\n", most)[-1]
            data = data[: -len(surplus)]
        return Batch(seq, count, data)


class Outbox:
    """Where unacknowledged lines wait. This one is memory; the journal has one on disk."""

    def __init__(self) -> None:
        self.size = 0
        self._batches: list[Batch] = []

    def add(self, batch: Batch) -> None:
        self._batches.append(batch)
        self.size += len(batch.data)

    def read(self, seq: int) -> Batch:
        """A batch that holds line `seq`."""
        if (newest := self._batches[-1]).seq <= seq:
            return newest
        return self._batches[bisect_right(self._batches, seq, key=lambda b: b.seq) - 1]

    def forget(self, acked: int) -> None:
        """Drops the batches whose lines are all acknowledged."""
        batches = self._batches
        done = 0
        for batch in batches:
            if batch.last > acked:
                break
            self.size -= len(batch.data)
            done += 1
        del batches[:done]

    def clear(self) -> None:
        self.size = 0
        self._batches = []

    def withdraw(self, kept: int) -> bytes:
        """Takes back every line after number `kept`."""
        batches = self._batches
        taken = []
        self.clear()
        for batch in batches:
            if batch.seq <= kept:
                self.add(batch.cut(batch.seq, kept - batch.seq + 1))
            if batch.last > kept:
                taken.append(batch.cut(max(batch.seq, kept + 1)).data)
        return b"".join(taken)


class Channel:
    def __init__(
        self, outbox: Outbox | None = None, *, received: int = 0, queued: int = 0, acked: int = 0
    ) -> None:
        self.outbox = outbox or Outbox()
        # Each counter is the number of a last line. Inbound: _ack_sent <= settled <= received.
        self.received = received
        self.settled = received
        self._ack_sent = received
        # Outbound: acked <= sent <= _ever_sent <= queued. A new socket moves `sent` back.
        self.queued = queued
        self._ever_sent = queued
        self.sent = acked
        self.acked = acked
        self.flight: deque[tuple[int, int]] = deque()  # last number and size of each batch sent
        self.flight_bytes = 0
        self.ack_after_batches = UNLIMITED  # set if the sender's window counts batches
        self.ack_due = False  # an ack must go now, and cannot wait for the heartbeat
        self._unacked_batches = 0  # inbound, since our last ack
        self._unacked_bytes = 0

    # Sending

    def queue(self, data: bytes, count: int = 0) -> None:
        """Numbers whole lines, which then arrive once and in order. Pass `count` if known."""
        batch = Batch(self.queued + 1, count or lines.count(data), data)
        self.outbox.add(batch)
        self.queued = batch.last

    def take(self, window_lines: int = UNLIMITED, window_bytes: int = 0) -> Batch | None:
        """The next lines to send, if the window is open. The last batch may exceed the window."""
        sent = self.sent
        if sent >= self.queued or self.flight_bytes >= (window_bytes or WINDOW_BYTES):
            return None
        if (room := window_lines - (sent - self.acked)) <= 0:
            return None
        batch = self.outbox.read(sent + 1)
        if batch.seq <= sent or batch.count > room:
            batch = batch.cut(sent + 1, room)
        sent = batch.last
        self.sent = sent
        if sent > self._ever_sent:
            self._ever_sent = sent
        size = len(batch.data)
        self.flight.append((sent, size))
        self.flight_bytes += size
        return batch

    def read(self, seq: int) -> Batch | None:
        """Lines from number `seq` on, for a sender that keeps its own place and needs no window."""
        if seq > self.queued:
            return None
        batch = self.outbox.read(seq).cut(seq)
        self._ever_sent = max(self._ever_sent, batch.last)
        return batch

    def acknowledge(self, ack: int) -> None:
        """The other end has every line up to `ack`. It cannot have one that was never sent."""
        if ack > self._ever_sent:
            ack = self._ever_sent
        if ack > self.acked:
            self.acked = ack
            flight = self.flight
            if ack > self.sent:
                self.sent = ack
            while flight and flight[0][0] <= ack:
                self.flight_bytes -= flight.popleft()[1]
            if self.outbox.size:
                self.outbox.forget(ack)

    def rewind(self, ack: int) -> None:
        """Starts on a new socket, whose other end has every line up to `ack`."""
        self.acknowledge(ack)
        self.sent = self.acked
        self.flight.clear()
        self.flight_bytes = 0

    def can_resume_from(self, ack: int) -> bool:
        """False if the other end has forgotten lines that it acked, or has some never sent."""
        return self.acked <= ack <= self._ever_sent

    def withdraw(self) -> bytes:
        """Takes back the lines that were never sent on any socket."""
        self.queued = self._ever_sent
        return self.outbox.withdraw(self.queued)

    # Receiving

    def accept(self, *batches: Batch) -> bytes:
        """Returns the lines that are new. Raises Gap, accepting none, if some are skipped."""
        received = self.received
        parts = []
        for batch in batches:
            if batch.seq > received + 1:
                raise Gap(f"expected message {received + 1}, got {batch.seq}")
            if batch.last > received:
                parts.append(batch.data if batch.seq > received else batch.cut(received + 1).data)
                received = batch.last
        data = b"".join(parts)
        self.received = received
        self._unacked_batches += len(parts)
        self._unacked_bytes += len(data)
        return data

    def settle(self) -> None:
        """Marks all that was received as safe, so that it may be acknowledged."""
        self.settled = self.received
        self.ack_due = (
            self._unacked_batches >= self.ack_after_batches
            or self._unacked_bytes >= ACK_AFTER_BYTES
        )

    def owes_ack(self) -> bool:
        return self.settled > self._ack_sent

    def ack(self) -> int:
        """Returns the number to acknowledge, and counts that ack as sent."""
        self._ack_sent = self.settled
        self.ack_due = False
        if self.settled == self.received:
            self._unacked_batches = 0
            self._unacked_bytes = 0
        return self.settled
