"""Whole lines and frames from a byte stream. The keeper imports this, so it stays light."""

import io
from collections import deque

MAX_MESSAGE_BYTES = 64 << 20
# For one read(), which allocates this much first. From 128 KiB, malloc maps and unmaps memory each
# time, and that costs more than all else that is done with a short message.
READ_BYTES = 96 << 10
SLICE_LINES = 400  # bounds the work on short lines, which a size in bytes does not
STUB_MARK = b"\0"  # no JSON text starts with it
STUB_EDGE_BYTES = 1024  # enough of each end to find a message's id and method


def stub(size: int, head: bytes, tail: bytes) -> bytes:
    """What stands in for a line that is too long, so that it can fail alone and in order."""
    return b"\0%d %b\0%b" % (size, head[:STUB_EDGE_BYTES], tail[-STUB_EDGE_BYTES:])


def count(data: bytes) -> int:
    """The number of whole lines in `data`."""
    # Faster than data.count(), which takes a byte at a time where find() and replace() take many.
    if 0 <= data.find(b"\n") == len(data) - 1:  # its first newline is its last byte
        return 1
    return len(data) - len(data.replace(b"\n", b""))


def split(data: bytes) -> list[bytes]:
    """The lines of newline-terminated `data`, without their newlines."""
    if 0 <= data.find(b"\n") == len(data) - 1:  # as in `count`
        return [data[:-1]]
    whole = data[: data.rfind(b"\n") + 1]
    return [line[:-1] for line in io.BytesIO(whole)]  # data.split() also takes a byte at a time


def join(lines: list[bytes]) -> bytes:
    return b"\n".join([*lines, b""])


class LineQueue:
    """Whole lines that wait, and are taken a few at a time."""

    def __init__(self) -> None:
        self.count = 0
        self._batches: deque[bytes] = deque()
        self._at = 0  # in the first batch

    def add(self, data: bytes) -> None:
        self._batches.append(data)
        self.count += count(data)

    def take(self, size: int) -> bytes:
        """At least one line, as `next_lines` gives them."""
        first = self._batches[0]
        data, self._at = next_lines(first, self._at, size)
        if self._at == len(first):
            self._batches.popleft()
            self._at = 0
        self.count -= count(data)
        return data


def next_lines(data: bytes, start: int, size: int) -> tuple[bytes, int]:
    """At most SLICE_LINES that begin within `size` bytes from `start`, and where they end."""
    end = data.find(b"\n", start + size - 1) + 1 or len(data)
    some = data[start:end]
    if size > SLICE_LINES and count(some) > SLICE_LINES:
        return next_lines(data, start, size // 2)
    return some, end


class PartialFrame:
    """The start of a frame, kept until the reads that follow complete it."""

    def __init__(self) -> None:
        self.missing = 0  # bytes, at least
        self._start = io.BytesIO()

    def keep(self, start: bytes, size: int) -> None:
        self.missing = size - self._start.write(start)

    def complete(self, chunk: bytes) -> bytes:
        """Returns the frame and all that follows it, or no bytes while it is incomplete."""
        self.missing = max(0, self.missing - self._start.write(chunk))
        if self.missing:
            return b""
        whole = self._start.getvalue()
        self._start = io.BytesIO()
        return whole


class LineSplitter:
    """Turns reads into whole lines. A line over `limit` becomes a stub; no read may exceed it."""

    def __init__(self, limit: int = MAX_MESSAGE_BYTES) -> None:
        self._limit = limit
        self._parts: list[bytes] = []
        self._size = 0

    def feed(self, chunk: bytes) -> bytes:
        if not self._parts and chunk[-1:] == b"\n":
            return chunk
        end = chunk.rfind(b"\n") + 1
        whole = chunk[:end]
        if end and self._parts:
            first = chunk.find(b"\n")
            self._keep(chunk[:first])
            if self._size > self._limit:
                self._parts = [stub(self._size, *self._parts)]
            whole = b"".join([*self._parts, chunk[first:end]])
            self._parts = []
            self._size = 0
        if end < len(chunk):
            self._keep(chunk[end:])
        return whole

    def finish(self) -> bytes:
        """The last line, if the stream ended without a newline."""
        return self.feed(b"\n") if self._parts else b""

    def _keep(self, part: bytes) -> None:
        self._parts.append(part)
        self._size += len(part)
        if self._size > self._limit:  # only its two ends are kept, for the stub
            kept = b"".join(self._parts)
            self._parts = [kept[:STUB_EDGE_BYTES], kept[-STUB_EDGE_BYTES:]]
