"""The frames between the server and a keeper. docs/architecture.md holds their contract.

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

# A keeper with this many frames unacknowledged lets output gather in its pipe. On a busy machine,
# keepers that woke for every line would take the processor from the server that they wait for.
WINDOW_FRAMES = 8
ACK_AFTER_LINES = 6

_HEADER = struct.Struct("!BQQI")  # kind, seq, ack, payload size


def frame(kind: int, seq: int = 0, ack: int = 0, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, seq, ack, len(payload)) + payload


def hello(channel: Channel) -> bytes:
    return frame(HELLO, VERSION, channel.ack())


def outgoing(channel: Channel, ack_after_lines: int = ACK_AFTER_LINES) -> bytes:
    """The frames for all that `channel` may send now."""
    frames = []
    while batch := channel.take():
        frames.append(frame(LINES, batch.seq, channel.ack(), batch.data))
    if channel.owes_ack(ack_after_lines):
        frames.append(frame(LINES, 0, channel.ack()))
    return b"".join(frames)


class Reader:
    """Applies the frames of one socket to a channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._buffer = bytearray()

    def feed(self, data: bytes) -> tuple[bytes, list[tuple[int, int, bytes]]]:
        """The new lines, and each other frame as (kind, seq, payload). Raises Gap."""
        buffer, batches, others, at = self._buffer, [], [], 0
        buffer += data
        while len(buffer) - at >= _HEADER.size:
            kind, seq, ack, size = _HEADER.unpack_from(buffer, at)
            start = at + _HEADER.size
            if len(buffer) < start + size:
                break
            at = start + size
            payload = bytes(memoryview(buffer)[start:at])
            if kind == HELLO:
                self._channel.rewind(ack)
            self._channel.acknowledge(ack)
            if kind != LINES:
                others.append((kind, seq, payload))
            elif payload:
                batches.append(Batch(seq, lines.count(payload), payload))
        del buffer[:at]
        return self._channel.accept(*batches), others
