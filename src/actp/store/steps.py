"""How steps reach the journal: a small one is appended to a log, and many are folded in at once.

An append costs a twentieth of a transaction, and survives the process just as well. By the time of
the fold, most requests have been answered and most lines acknowledged, and those are never stored.

Each entry of the log is a size, a checksum and a Step. The checksums form a chain that starts from
a key in the tables. Every fold changes that key in its own transaction, so a step is either in the
tables or valid in the log: never both, and never without those before it.
"""

import io
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from zlib_ng.zlib_ng import crc32

from actp.core.effects import Erase, Output, Replay
from actp.core.records import Usage
from actp.store.archive import ArchiveJournal
from actp.wire import lines
from actp.wire.channel import Batch

LOG_SUFFIX = "-steps"
# These bound the pause that a fold takes.
LOG_BYTES = 2 << 20  # not counting its longest entry
LONG_BYTES = 16 << 10  # the log takes one step with an output that is longer
MAX_OUTPUT_BYTES = 8 << 20

_HEADER = struct.Struct("!II")  # size, checksum


class Step(msgspec.Struct, array_like=True, gc=False):
    """A stored format, like the records: add fields at the end, with defaults."""

    now: float
    last_id: int
    positions: dict[int, tuple[int, int]]  # of channels: the last line received, and acknowledged
    records: dict[int, bytes | None]  # None for one that is deleted
    outputs: list[Output | Replay | Erase]
    closed: tuple[int, ...] = ()  # channels
    usage: Sequence[Usage] = ()


_encode_into = msgspec.msgpack.Encoder().encode_into
_decode = msgspec.msgpack.Decoder(Step).decode


@dataclass(slots=True)
class Position:
    """A channel, as the tables have it."""

    received: int
    acked: int
    queued: int
    stored: int  # bytes


_Stream = tuple[tuple[int, ...], int, bool]  # an Output's channels, transcript and mark


class Merged:
    """Steps as one, the outputs of a stream joined where nothing of it came between them."""

    def __init__(self, *steps: Step) -> None:
        self.count = 0
        self._usage: list[Usage] = []
        self.step = Step(0.0, 0, {}, {}, [], usage=self._usage)
        self._open: dict[_Stream, Output] = {}  # those that can still grow
        self._latest: dict[int, _Stream] = {}  # for each channel and transcript
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
        self.count += 1
        whole = self.step
        whole.now = step.now
        whole.last_id = step.last_id
        whole.closed = step.closed
        whole.positions |= step.positions
        whole.records |= step.records
        self._usage += step.usage
        for item in step.outputs:
            if not isinstance(item, Output):
                self._open.clear()
                whole.outputs.append(item)
            elif last := self._open.get(stream := (item.channels, item.transcript, item.mark)):
                last.lines += item.lines
            else:
                self._begin(stream, item)

    def _begin(self, stream: _Stream, item: Output) -> None:
        for owner in filter(None, (*item.channels, item.transcript)):
            self._open.pop(self._latest.get(owner, stream), None)
            self._latest[owner] = stream
        self._open[stream] = Output(item.channels, item.lines.copy(), item.transcript, item.mark)
        self.step.outputs.append(self._open[stream])


class StepJournal(ArchiveJournal):
    """Transcripts are read with their unfolded steps. A channel keeps its own unfolded lines."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._positions: dict[int, Position] = {}
        self._checksum = 0
        self._log_size = 0  # without its longest entry
        self._longest = 0
        self.unfolded = Merged()  # as they come, since all traffic waits for a fold
        self._log: io.RawIOBase | io.BytesIO = io.BytesIO()
        if path != ":memory:":
            self._log = io.FileIO(
                path + LOG_SUFFIX, "a+", opener=lambda name, flags: os.open(name, flags, 0o600)
            )

    def close(self) -> None:
        self._log.close()
        super().close()

    def recover(self) -> None:
        """Fold what the last server left in the log. Call this before all else."""
        self._positions.clear()
        self._log.seek(0)
        key = self.facts().get("log_key")
        self.unfolded = Merged(*read_log(self._log.read() or b"", key) if type(key) is int else ())
        self._log_size = LOG_BYTES  # whatever it holds is spent
        self.fold()
        self.upgrade_sessions()

    def has_room_for(self, long_output: int) -> bool:
        return self._longest < LONG_BYTES and long_output <= MAX_OUTPUT_BYTES

    def append(self, step: Step) -> None:
        """Commit a step that only changes records and has Outputs."""
        if self._log_size >= LOG_BYTES:
            self.fold(step)
            return
        entry = bytearray(_HEADER.size)
        _encode_into(step, entry, _HEADER.size)
        checksum = crc32(memoryview(entry)[_HEADER.size :], self._checksum)
        _HEADER.pack_into(entry, 0, len(entry) - _HEADER.size, checksum)
        try:
            written = self._log.write(entry)
        except OSError:
            written = 0
        if written != len(entry):
            self._log_size = LOG_BYTES  # nothing may follow a torn entry
            self.fold(step)
            return
        self._checksum = checksum
        self._log_size += min(written, self._longest)
        self._longest = max(written, self._longest)
        self.commits += 1
        self.unfolded.add(step)

    def fold(self, *last: Step) -> None:
        """Put the log's steps, and then `last`, into the tables in one transaction."""
        key = int.from_bytes(os.urandom(4))
        try:
            with self:
                self._store([part.step for part in (self.unfolded, Merged(*last)) if part.count])
                self.put_fact("log_key", key)
        except BaseException:
            self._positions.clear()
            raise
        self.unfolded = Merged()
        self._checksum = key
        if self._log_size or self._longest:
            self._longest = 0
            self._log_size = LOG_BYTES  # every step is folded, for as long as this fails
            with suppress(OSError):
                self._log_size = self._log.truncate(self._log.seek(0))

    def _store(self, steps: list[Step]) -> None:
        positions: dict[int, tuple[int, int]] = {}
        records: dict[int, bytes | None] = {}
        for step in steps:
            positions |= step.positions
            records |= step.records
        for channel, (received, acked) in positions.items():
            position = self.stored_position(channel)
            if acked > position.acked and position.stored:
                position.stored -= self.trim(channel, acked)
            position.received = received
            position.acked = acked
            self.put_position(channel, received, acked)
        for id, body in records.items():
            self.put_record(id, body)
        for step in steps:
            self.put_usage(step.usage)
            for item in step.outputs:
                if isinstance(item, Output):
                    self._store_output(item, step.now)
                elif isinstance(item, Replay):
                    self._store_replay(item)
                else:
                    self.erase(item.session)
        if steps:
            for channel in steps[-1].closed:
                self.drop_channel(channel)
                self._positions.pop(channel, None)
            self.put_fact("reserved_id", steps[-1].last_id)

    def _store_replay(self, replay: Replay) -> None:
        position = self.stored_position(replay.link)
        added = self.put_replay(replay.link, position.queued, replay.session, replay.marks)
        replay.count, replay.size = added
        position.queued += replay.count
        position.stored += replay.size

    def _store_output(self, output: Output, now: float) -> None:
        data = lines.join(output.lines)
        count = len(output.lines)
        entry = None
        if output.transcript:
            entry = self.put_entry(output.transcript, now, output.mark, count, data)
        for channel in output.channels:
            position = self.stored_position(channel)
            batch = Batch(position.queued + 1, count, data)
            position.queued = batch.last
            if batch.last > position.acked:
                owed = batch.cut(max(batch.seq, position.acked + 1))
                self.put_lines(channel, owed, entry)
                position.stored += len(owed.data)

    # Reading

    def stored_position(self, channel: int) -> Position:
        if channel not in self._positions:
            self._positions[channel] = Position(*self.position(channel))
        return self._positions[channel]

    def transcript_after(self, session: int, key: int) -> tuple[int, bytes]:
        found = super().transcript_after(session, key)
        if found[1] or not self._unfolded_lines(session):
            return found
        self.fold()
        return super().transcript_after(session, key)

    def transcript(self, session: int) -> Iterator[bytes]:
        """A transcript's lines, a batch at a time. The journal may be written in between."""
        key, data = super().transcript_after(session, 0)
        while data:
            yield data
            key, data = super().transcript_after(session, key)
        if latest := self._unfolded_lines(session):  # with no fold, so that a full disk can be read
            yield lines.join(latest)

    def _unfolded_lines(self, session: int) -> list[bytes]:
        outputs = self.unfolded.step.outputs
        ours = (o for o in outputs if isinstance(o, Output) and o.transcript == session)
        return [line for output in ours for line in output.lines]


def read_log(log: bytes, checksum: int) -> Iterator[Step]:
    """The steps of a log, up to the first that is torn or spent."""
    at = 0
    while at + _HEADER.size <= len(log):
        size, expected = _HEADER.unpack_from(log, at)
        at += _HEADER.size + size
        body = log[at - size : at]
        checksum = crc32(body, checksum)
        if checksum != expected or not body:
            return
        yield _decode(body)
