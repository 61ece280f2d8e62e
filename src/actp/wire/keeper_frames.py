"""The frames between the server and a keeper. docs/internals/architecture.md holds their contract.

A keeper outlives upgrades of the server, so a later server must go on reading this version.
"""

from __future__ import annotations

import struct

from actp.wire import lines
from actp.wire.channel import Batch, Channel

VERSION = 1

HELLO = 1  # first, both ways: seq is VERSION, and ack is the last line received
LINES = 2  # whole lines numbered from seq; with no lines, just an ack
STOP = 3  # to the keeper: stop the agent
EXITED = 4  # to the server, after the last line: the exit code, a newline, the end of stderr
RELEASE = 5  # to the keeper: the exit is in the journal, so it may go

CANNOT_RUN = 127  # the exit code of an agent that did not start, as a shell reports it

# A keeper with this many frames unacknowledged lets output gather in its pipe. On a busy machine,
# keepers that woke for every line would take the processor from the server that they wait for.
WINDOW_FRAMES = 3

_HEADER = struct.Struct("!BQQI")  # kind, seq, ack, payload size


def frame(kind: int, seq: int = 0, ack: int = 0, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, seq, ack, len(payload)) + payload


def hello(channel: Channel) -> bytes:
    return frame(HELLO, VERSION, channel.ack())


def exited(code: int, stderr: bytes) -> bytes:
    return frame(EXITED, payload=b"%d\n%b" % (code, stderr))


def outgoing(channel: Channel) -> bytes:
    """The frames for all that `channel` may send now."""
    parts: list[bytes] = []
    while channel.sent < channel.queued and (batch := channel.take()):
        parts.append(_HEADER.pack(LINES, batch.seq, channel.ack(), len(batch.data)))
        parts.append(batch.data)
    # An ack is still due only if there were no lines to carry it.
    return frame(LINES, 0, channel.ack()) if channel.ack_due else b"".join(parts)


class Reader:
    """Applies the frames of one socket to a channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._partial = lines.PartialFrame()
        channel.ack_after_batches = WINDOW_FRAMES

    def feed(self, data: bytes) -> tuple[bytes, list[tuple[int, int, bytes]]]:
        """The new lines, and each other frame as (kind, seq, payload). Raises Gap."""
        if self._partial.missing:
            data = self._partial.complete(data)
        channel = self._channel
        batches = []
        others = []
        at = 0
        end = len(data)
        while at < end:
            start = at + _HEADER.size
            size = 0
            if start <= end:
                kind, seq, ack, size = _HEADER.unpack_from(data, at)
            if start + size > end:
                self._partial.keep(data[at:], _HEADER.size + size)
                break
            at = start + size
            payload = data[start:at]
            if kind == HELLO:
                channel.rewind(ack)
            elif ack > channel.acked:
                channel.acknowledge(ack)
            if kind != LINES:
                others.append((kind, seq, payload))
            elif payload:
                batches.append(Batch(seq, lines.count(payload), payload))
        return channel.accept(*batches), others
