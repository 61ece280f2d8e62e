"""The messages that wait for room on one socket, and which goes next. No I/O.

They go in order until they are sorted into lanes. From then on the lanes take turns, a slice of
lines or a piece of a long message each.
"""

from collections import deque
from collections.abc import Iterator

from actp.wire import lines
from actp.wire.channel import Batch
from actp.wire.codecs import Piece
from actp.wire.lanes import Lane, Lanes
from actp.wire.pieces import SLOTS, Part, digest

LONG_LINE_BYTES = 16 << 10  # a longer line goes in pieces, unless one piece would hold it
UNNUMBERED = 0


class _Run:
    """Consecutive lines. `seq` is the number of the one that starts at `at`, or UNNUMBERED."""

    __slots__ = ("at", "data", "line_size", "offset", "seq", "slot")

    def __init__(self, seq: int, data: bytes) -> None:
        self.seq = seq
        self.data = data
        self.at = 0
        # While that line is going in pieces:
        self.slot: int | None = None
        self.line_size = 0
        self.offset = 0

    def advance(self, size: int, count: int) -> None:
        self.at += size
        self.slot = None
        if self.seq != UNNUMBERED:
            self.seq += count


Phase = dict[Lane, deque[_Run]]  # lanes that may pass one another, the next to send first


class Backlog:
    """`parts` are the starts of long messages that the receiver has from an earlier socket."""

    def __init__(self, lanes: Lanes, parts: list[Part]) -> None:
        self.size = 0  # bytes
        self.finished_line = b""  # the one whose last piece `take` has just returned
        self._lanes = lanes
        self._parts = {part.slot: part for part in parts}
        self._free_slots = list(range(SLOTS))
        self._phases: deque[Phase] = deque()  # one starts when the one before it is empty
        self._unsorted: deque[_Run] = deque()  # after all phases

    @property
    def is_sorted(self) -> bool:
        return bool(self._phases)

    def add(self, seq: int, data: bytes, *, in_order: bool = False) -> None:
        """With `in_order`, these lines are in no lane. Nothing unsorted may be waiting then."""
        self.size += len(data)
        if in_order:
            self._place(None, _Run(seq, data))
        else:
            self._unsorted.append(_Run(seq, data))

    def sort(self) -> None:
        while self._unsorted:
            run = self._unsorted.popleft()
            rest = run.data[run.at :]
            batch = lines.split(rest)
            seq = run.seq
            done = 0
            for lane, count in self._lanes.sort(rest):
                data = rest if count == len(batch) else lines.join(batch[done : done + count])
                if done:
                    run = _Run(seq and seq + done, data)
                else:  # its first line may be under way
                    run.data = data
                    run.at = 0
                self._place(lane, run)
                done += count

    def _place(self, lane: Lane, run: _Run) -> None:
        if not self._phases or (lane is None) != (None in self._phases[-1]):
            self._phases.append({})
        self._phases[-1].setdefault(lane, deque()).append(run)

    def take(self, slice_bytes: int, piece_bytes: int) -> Batch | Piece | None:
        """The next lines or piece. A piece has its line's number only if it is the last."""
        if not self._phases:
            return self._take_from(self._unsorted, slice_bytes, piece_bytes)
        phase = self._phases[0]
        for lane, runs in phase.items():
            if taken := self._take_from(runs, slice_bytes, piece_bytes):
                del phase[lane]
                if runs:
                    phase[lane] = runs
                elif not phase:
                    self._phases.popleft()
                return taken
        return None

    def unnumbered(self) -> bytes:
        """The waiting lines that have no number, in an order that keeps each lane's."""
        return b"".join(run.data[run.at :] for run in self._runs() if run.seq == UNNUMBERED)

    def _runs(self) -> Iterator[_Run]:
        for phase in self._phases:
            for runs in phase.values():
                yield from runs
        yield from self._unsorted

    def _take_from(
        self, runs: deque[_Run], slice_bytes: int, piece_bytes: int
    ) -> Batch | Piece | None:
        """None if there is nothing, or if a long line finds no free slot."""
        if not runs:
            return None
        run = runs[0]
        taken: Batch | Piece | None = None
        if run.slot is None:
            taken = self._take_lines(run, slice_bytes, piece_bytes)
        if run.slot is not None:
            taken = self._take_piece(run, run.slot, piece_bytes)
        if run.at == len(run.data):
            runs.popleft()
        return taken

    def _take_lines(self, run: _Run, slice_bytes: int, piece_bytes: int) -> Batch | None:
        """If the next line is long, starts that in a slot instead."""
        data = run.data
        first_end = data.find(b"\n", run.at) + 1
        if first_end - run.at > max(LONG_LINE_BYTES, piece_bytes):
            self._start_long_line(run, first_end - run.at)
            return None
        end = max(first_end, data.rfind(b"\n", run.at, run.at + slice_bytes) + 1)
        taken = data[run.at : end]
        batch = Batch(run.seq, lines.count(taken), taken)
        run.advance(len(taken), batch.count)
        self.size -= len(taken)
        return batch

    def _start_long_line(self, run: _Run, size: int) -> None:
        if not self._free_slots:
            return
        line = memoryview(run.data)[run.at : run.at + size]
        run.line_size = size
        run.offset = 0
        # Another message's part is overwritten only when no slot is empty.
        run.slot = min(self._free_slots, key=self._parts.__contains__)
        for part in self._parts.values():
            if part.size == size and digest(line[: part.held]) == part.sha256:
                run.slot = part.slot
                run.offset = part.held
                break
        self._free_slots.remove(run.slot)
        self._parts.pop(run.slot, None)

    def _take_piece(self, run: _Run, slot: int, piece_bytes: int) -> Piece:
        start = run.offset
        run.offset = min(start + piece_bytes, run.line_size)
        data = run.data[run.at + start : run.at + run.offset]
        piece = Piece(slot, run.line_size, start, UNNUMBERED, data)
        if piece.is_last:
            piece.seq = run.seq
            if run.seq == UNNUMBERED:
                self.finished_line = run.data[run.at : run.at + run.line_size]
            run.advance(run.line_size, 1)
            self.size -= run.line_size
            self._free_slots.append(slot)
        return piece
