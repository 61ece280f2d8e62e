"""The receiver of long messages in pieces, and of messages that passed others. No I/O.

What it holds outlives a socket. It describes that in a `Progress`, so that the next socket goes on
from there. A part of a message is known by its hash, so a restarted sender can go on with it too.
"""

from bisect import bisect_left

import msgspec

from actp.wire import codecs
from actp.wire.channel import Batch, Channel
from actp.wire.codecs import Piece
from actp.wire.websocket import Violation

SLOTS = 3  # long messages that may be under way at once
MAX_RANGES = 1 << 19  # of lines that came early; more than a sender's read-ahead can make
MAX_REPORTED_RANGES = 64  # the others are sent again, and dropped
PROGRESS_HEADER = "Actp-Progress"


class Part(msgspec.Struct, array_like=True):
    """The start of a long message, which the receiver has."""

    slot: int
    size: int
    held: int
    sha256: str


class Progress(msgspec.Struct, omit_defaults=True):
    parts: list[Part] = []
    early: list[tuple[int, int]] = []  # the first and last number of lines that came early

    def header(self) -> dict[str, str]:
        if not (self.parts or self.early):
            return {}
        return {PROGRESS_HEADER: msgspec.json.encode(self).decode()}


def read_progress(header: str) -> Progress:
    """It only saves work, so what is unreadable counts as nothing."""
    if not header:
        return Progress()
    try:
        found = msgspec.json.decode(header, type=Progress)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return Progress()
    parts = {p.slot: p for p in found.parts if 0 <= p.slot < SLOTS and 0 < p.held < p.size}
    early = [(first, last) for first, last in found.early if first <= last]
    return Progress(list(parts.values()), sorted(early[:MAX_REPORTED_RANGES]))


def digest(*blocks: bytes | memoryview) -> str:
    import hashlib  # only a link that was cut in a long message needs it

    found = hashlib.sha256()
    for block in blocks:
        found.update(block)
    return found.hexdigest()


class _Slot:
    def __init__(self, size: int) -> None:
        self.size = size
        self.held = 0
        self.blocks: list[bytes] = []
        self.sha256 = ""  # of the blocks, once it has been asked for


class Assembler:
    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}

    def add(self, piece: Piece) -> Batch | None:
        """Returns the message that this piece completes. Raises Violation."""
        if piece.slot >= SLOTS or piece.size > codecs.MAX_FRAME_BYTES or not piece.data:
            raise Violation("a piece is empty, or past a limit")
        slot = self._slots.pop(piece.slot, None) if piece.offset else _Slot(piece.size)
        if slot is None or (slot.size, slot.held) != (piece.size, piece.offset):
            raise Violation("a piece does not follow the one before it")
        slot.blocks.append(piece.data)
        slot.held += len(piece.data)
        slot.sha256 = ""
        if slot.held < slot.size:
            self._slots[piece.slot] = slot
            return None
        self._slots.pop(piece.slot, None)
        line = b"".join(slot.blocks)
        if line.find(b"\n") != slot.size - 1 or len(line) != slot.size:
            raise Violation("a message's pieces are not one line")
        return Batch(piece.seq, 1, line)

    def parts(self) -> list[Part]:
        for slot in self._slots.values():
            slot.sha256 = slot.sha256 or digest(*slot.blocks)
        return [Part(number, s.size, s.held, s.sha256) for number, s in self._slots.items()]


class EarlyLines:
    """Lets a channel take lines that come before their turn, each once. Only the client does:
    it keeps this in memory, which lasts as long as its link."""

    def __init__(self) -> None:
        self.ranges: list[tuple[int, int]] = []  # in order, apart, and past `channel.received`

    def accept(self, channel: Channel, batches: list[Batch]) -> bytes:
        """Returns the lines that are new. Raises Violation, accepting none."""
        if len(self.ranges) >= MAX_RANGES:
            raise Violation("too many messages came before their turn")
        new = []
        for batch in batches:
            unseen = without(batch, self.ranges) if self.ranges else (batch,)
            for run in unseen:
                if run.seq > channel.received + 1:
                    self._add(run.seq, run.last)
                    new.append(run.data)
                    continue
                new.append(channel.accept(run))
                if self.ranges and self.ranges[0][0] == channel.received + 1:
                    channel.received = self.ranges.pop(0)[1]
        return b"".join(new)

    def _add(self, first: int, last: int) -> None:
        ranges = self.ranges
        at = bisect_left(ranges, (first, last))
        if at < len(ranges) and ranges[at][0] == last + 1:
            last = ranges.pop(at)[1]
        if at and ranges[at - 1][1] == first - 1:
            ranges[at - 1] = ranges[at - 1][0], last
        else:
            ranges.insert(at, (first, last))


def without(batch: Batch, ranges: list[tuple[int, int]]) -> list[Batch]:
    """The runs of lines in `batch` that are in none of the sorted `ranges`."""
    runs = []
    seq = batch.seq
    at = bisect_left(ranges, seq, key=lambda each: each[1])
    while at < len(ranges) and ranges[at][0] <= batch.last:
        first, last = ranges[at]
        if first > seq:
            runs.append(batch.cut(seq, first - seq))
        seq = max(seq, last + 1)
        at += 1
    if seq <= batch.last:
        runs.append(batch.cut(seq))
    return runs
