"""`actp.streams.v1` on one WebSocket: sessions and side streams take turns, at the path's pace.

The two ends let one session pass another in different ways, since each must keep its promise of
exactly once. The server's messages have their numbers from the journal, so it sends them out of
order, and the client remembers which it has. The journal takes a client's messages only in order,
so the client numbers each at the last moment, as its last byte is sent.
"""

from actp.wire import codecs
from actp.wire.backlog import UNNUMBERED, Backlog
from actp.wire.channel import UNLIMITED, Batch, Channel
from actp.wire.codecs import Piece, Receipt, Record
from actp.wire.connection import MAX_UNSENT_CONTROLS, LinkProtocol
from actp.wire.jsontext import Json
from actp.wire.lanes import Lanes
from actp.wire.pacing import RECEIPT_AFTER_BYTES, Pacer
from actp.wire.pieces import MAX_REPORTED_RANGES, Assembler, EarlyLines, Progress, without
from actp.wire.streams import Multiplexer
from actp.wire.websocket import BINARY, Frame

SORT_AFTER_SECONDS = 0.1  # of waiting for room; a shorter wait is not worth reading the messages
READ_AHEAD_BYTES = 32 << 20  # how far past the oldest unacknowledged message another can be found
READ_STEP_BYTES = 2 << 20  # of that, in one turn of the event loop
MAX_COMPRESSION = 8  # by which a slice of lines may be longer than a piece
BULK_BYTES = 16 << 10  # more updates than a model streams at once


class LinkEnd:
    """What one end keeps in memory from one socket to the next. The client `dials`."""

    def __init__(self, *, dials: bool) -> None:
        self.dials = dials
        self.streams = Multiplexer(dials=dials)
        self.lanes = Lanes()
        self.assembler = Assembler()
        self.early = EarlyLines()

    def progress(self) -> Progress:
        return Progress(self.assembler.parts(), self.early.ranges[:MAX_REPORTED_RANGES])


class MultiplexedProtocol(LinkProtocol):
    """Lasts as long as one socket. `theirs` is what the other end has from earlier ones."""

    def __init__(
        self,
        channel: Channel,
        codec: codecs.StreamsCodec,
        their_ack: int,
        now: float,
        end: LinkEnd,
        theirs: Progress,
    ) -> None:
        super().__init__(channel, codec, their_ack, now)
        self._codec = codec
        self._end = end
        self._streams = end.streams
        self._theirs_early = theirs.early
        self._backlog = Backlog(end.lanes, theirs.parts)
        self._pacer = Pacer()
        self._blocked_since: float | None = None
        self._compression = 1  # of the last slice
        self._streams_are_next = False
        self._received = 0  # bytes on this socket
        self._receipted = 0
        end.streams.channel.rewind(0)
        if end.dials:
            self._hold_lines_to_resend()

    # Receiving

    def receive(self, frames: list[Frame], now: float = 0.0) -> tuple[bytes, list[Json]]:
        batches: list[Batch] = []
        controls: list[Json] = []
        end = self._end
        for opcode, payload in frames:
            ack, content = self._codec.decode_any(opcode, payload)
            self.channel.acknowledge(ack)
            if isinstance(content, Receipt):
                self._pacer.receipt(content.size, now)
                if self._pacer.is_slow:
                    self._codec.compress_harder()
                self._streams.channel.acknowledge(content.record)
                continue
            if opcode == BINARY:
                self._received += len(payload)
            if isinstance(content, Piece):
                content = end.assembler.add(content)
            if isinstance(content, Batch):
                batches.append(content)
            elif isinstance(content, Record):
                self._streams.receive(content.seq, content.data)
            elif content:
                self._take_control(content, controls)
        if end.dials:  # its owner tells the lanes of any requests, since it reads each line anyway
            return end.early.accept(self.channel, batches), controls
        data = self.channel.accept(*batches)
        end.lanes.note_received(data)
        return data, controls

    @property
    def wants_flush(self) -> bool:
        due = RECEIPT_AFTER_BYTES if self._receipted else 1
        return self._received - self._receipted >= due

    def queue_heartbeat(self, now: float) -> None:
        super().queue_heartbeat(now)
        if self._received > self._receipted and len(self._controls) < MAX_UNSENT_CONTROLS:
            self._controls.append(self._receipt())

    def _receipt(self) -> Frame:
        self._receipted = self._received
        return self._codec.encode_receipt(Receipt(self._received, self._streams.channel.ack()))

    # Sending

    @property
    def all_sent(self) -> bool:
        return super().all_sent and not self._backlog.size and not self._streams.has_output

    @property
    def held_bytes(self) -> int:
        return self._backlog.size

    def release(self) -> None:
        newer = self.channel.withdraw()
        if waiting := self._backlog.unnumbered() + newer:
            self.channel.queue(waiting)
        self._backlog = Backlog(self._end.lanes, [])

    def _data_frames(self, now: float) -> list[Frame]:
        frames = [self._receipt()] if self.wants_flush else []
        channel = self.channel
        pacer = self._pacer
        if pacer.room <= 0:
            return frames
        if not self._backlog.size and not self._streams.has_output:  # as for most messages
            if channel.sent < channel.queued and (
                batch := self._take_short_batch(pacer.piece_bytes)
            ):
                frames.append(self._lines_frame(batch))
                pacer.sent(len(frames[-1][1]), now)
            if channel.sent == channel.queued and not self._backlog.size:
                self._blocked_since = None
                return frames
        return frames + self._frames_in_turn(now)

    def _frames_in_turn(self, now: float) -> list[Frame]:
        frames = []
        blocked_since = self._blocked_since
        is_late = blocked_since is not None and now - blocked_since >= SORT_AFTER_SECONDS
        if is_late or self._backlog.is_sorted:
            self._fill_backlog(READ_STEP_BYTES, READ_AHEAD_BYTES)
            self._backlog.sort()
        while self._pacer.room > 0 and (frame := self._next_frame()):
            self._pacer.sent(len(frame[1]), now)
            frames.append(frame)
        if self._pacer.room > 0:
            self._blocked_since = None
        elif blocked_since is None:
            self._blocked_since = now
        return frames

    def _next_frame(self) -> Frame | None:
        if self._streams_are_next and (frame := self._record_frame()):
            self._streams_are_next = False
            return frame
        frame = self._message_frame()
        self._streams_are_next = frame is not None
        return frame or self._record_frame()

    def _record_frame(self) -> Frame | None:
        record = self._streams.has_output and self._streams.take(self._pacer.piece_bytes)
        return self._codec.encode_record(Record(record.seq, record.data)) if record else None

    def _message_frame(self) -> Frame | None:
        channel = self.channel
        backlog = self._backlog
        piece_bytes = self._pacer.piece_bytes
        if not backlog.size:
            if channel.sent == channel.queued:
                return None
            if batch := self._take_short_batch(piece_bytes):
                return self._lines_frame(batch)
            self._fill_backlog(1)
        taken = backlog.take(piece_bytes * self._compression, piece_bytes)
        if taken is None:
            return None
        if isinstance(taken, Piece):
            if taken.is_last and taken.seq == UNNUMBERED:
                taken.seq = self._number(backlog.finished_line).seq
                backlog.finished_line = b""
            return self._codec.encode_piece(taken, is_slow=self._pacer.is_slow)
        batch = self._number(taken.data) if taken.seq == UNNUMBERED else taken
        frame = self._lines_frame(batch)
        self._compression = max(1, min(len(batch.data) // len(frame[1]), MAX_COMPRESSION))
        return frame

    def _lines_frame(self, batch: Batch) -> Frame:
        codec = self._codec
        size = len(batch.data)
        is_streaming = not self._end.dials and size + self._backlog.size < BULK_BYTES
        if size <= codec.SHORT_BYTES or (self._pacer.has_room_to_spare and not is_streaming):
            return codec.encode_plain(batch, self.channel.ack())
        return codec.encode_slice(batch, self.channel.ack())

    def _take_short_batch(self, most: int) -> Batch | None:
        """The usual case: nothing waits, and the next lines fit in one frame."""
        channel = self.channel
        if self._end.dials:
            fits = len(channel.outbox.read(channel.sent + 1).data) <= most
            return channel.take(window_bytes=UNLIMITED) if fits else None
        batch = channel.take()
        if batch and (len(batch.data) > most or self._theirs_early):
            self._hold(batch)
            return None
        return batch

    def _fill_backlog(self, size: int, window_bytes: int = 0) -> None:
        """Moves lines from the channel until the backlog has grown by `size`, if it can."""
        channel = self.channel
        backlog = self._backlog
        if self._end.dials:
            if channel.sent < channel.queued:
                backlog.add(UNNUMBERED, channel.withdraw())
            return
        wanted = backlog.size + size
        while backlog.size < wanted and (batch := channel.take(window_bytes=window_bytes)):
            self._hold(batch)

    def _hold(self, batch: Batch) -> None:
        for run in without(batch, self._theirs_early):
            self._backlog.add(run.seq, run.data)
        if self._theirs_early and self._theirs_early[-1][1] <= batch.last:
            self._theirs_early = []

    def _hold_lines_to_resend(self) -> None:
        """The server may have these already, so they keep their numbers and their order."""
        unsent = self.channel.withdraw()
        while batch := self.channel.take(window_bytes=UNLIMITED):
            self._backlog.add(batch.seq, batch.data, in_order=True)
        if unsent:
            self.channel.queue(unsent)

    def _number(self, data: bytes) -> Batch:
        """Gives a client's lines the next numbers, ahead of any that it has queued since."""
        self._fill_backlog(UNLIMITED)
        self.channel.queue(data)
        batch = self.channel.take(window_bytes=UNLIMITED)
        assert batch is not None
        return batch
