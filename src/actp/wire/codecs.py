"""The frames of a link. docs/reference/wire.md is their specification.

`actp.v1` puts each message in a JSON text frame. `actp.batch.v1` keeps those frames for control,
and carries many lines in one compressed binary frame. `actp.streams.v1` adds side streams, and
pieces of long messages.
"""

import struct
from typing import cast

import msgspec
from zlib_ng import zlib_ng as zlib

from actp.wire import acp, lines, websocket
from actp.wire.channel import UNLIMITED, Batch
from actp.wire.jsontext import Json, encode, members, value
from actp.wire.websocket import BINARY, TEXT, Frame, Violation

CLOSE_REPLACED = 4001
CLOSE_ENDED = 4002
CLOSE_PROTOCOL = 4003
CLOSE_SILENT = 4004

ENVELOPE_BYTES = 128  # room for a frame's own fields around a message

_ZlibError = cast(type[Exception], zlib.error)  # its stub describes an instance

Decoded = tuple[int, Batch | Json | None]  # the frame's ack, and its lines or its control message


def control(kind: str, **fields: object) -> Frame:
    return TEXT, encode({"t": kind, **fields})


class Codec:
    """`actp.v1`. An instance serves one socket."""

    name = "actp.v1"
    max_message = (16 << 20) - ENVELOPE_BYTES
    window_lines = 1000
    ack_after_batches = 50  # of one line each
    heartbeat_seconds = 10.0
    extra_controls = False  # `status` and `credentials`

    def encode(self, batch: Batch, ack: int) -> list[Frame]:
        middle = b',"ack":%d,"msg":' % ack if ack else b',"msg":'
        limit = self.max_message
        frames: list[Frame] = []
        for seq, line in enumerate(lines.split(websocket.as_text(batch.data)), batch.seq):
            message = line if len(line) <= limit else acp.stand_in(line, limit)
            frames.append((TEXT, b'{"t":"msg","seq":%d%b%b}' % (seq, middle, message)))
        return frames

    def decode(self, opcode: int, payload: bytes) -> Decoded:
        """Raises Violation."""
        if opcode != TEXT:
            return 0, None
        fields = members(payload)
        if fields is None:
            raise Violation("a frame is not a JSON object")
        seq = value(fields.get("seq")) or 0
        ack = value(fields.get("ack")) or 0
        if type(seq) is not int or type(ack) is not int:
            raise Violation("seq and ack must be whole numbers")
        if value(fields.get("t")) != "msg":
            return ack, {key: value(item) for key, item in fields.items()}
        line = bytes(fields.get("msg", b"")).replace(b"\n", b" ")
        return ack, Batch(seq, 1, line + b"\n")


class BatchCodec(Codec):
    """`actp.batch.v1`. The compressor's history lasts as long as the socket."""

    name = "actp.batch.v1"
    max_message = lines.MAX_MESSAGE_BYTES
    window_lines = UNLIMITED
    ack_after_batches = UNLIMITED
    heartbeat_seconds = 3.0
    extra_controls = True

    PLAIN = b"\0"
    DEFLATED = b"\1"
    FRAME_BYTES = 512 << 10  # a batch is cut at the first line end past this
    LONG_LINE_BYTES = 1 << 20  # such a line is an image, which takes long to compress, for little
    SHORT_BYTES = 128  # less than any update: a short request or reply, which someone waits for
    MAX_INFLATED_BYTES = 2 << 20  # more than is ever compressed into one frame
    WINDOW_BITS = 15
    MEMORY_LEVEL = 5
    SLOW_PATH_LEVEL = 3  # about a third smaller than the fastest, for twice the time
    _FLUSH_TAIL = b"\0\0\xff\xff"  # ends every flush, so it need not travel

    def __init__(self) -> None:
        self._start_compressing(zlib.Z_BEST_SPEED)
        self._inflate = zlib.decompressobj(-self.WINDOW_BITS)

    def _start_compressing(self, level: int) -> None:
        self._level = level
        self._deflate = zlib.compressobj(level, zlib.DEFLATED, -self.WINDOW_BITS, self.MEMORY_LEVEL)

    def compress_harder(self) -> None:
        """For a slow path. Each frame ends with a flush, so a new compressor can go on with the
        stream, and the reader need not know."""
        if self._level != self.SLOW_PATH_LEVEL:
            self._start_compressing(self.SLOW_PATH_LEVEL)

    def encode(self, batch: Batch, ack: int) -> list[Frame]:
        if len(batch.data) <= self.SHORT_BYTES:
            return [self.encode_plain(batch, ack)]
        frames: list[Frame] = []
        seq = batch.seq
        data = batch.data
        at = 0
        while at < len(data):
            end = data.find(b"\n", at + self.FRAME_BYTES) + 1 or len(data)
            body = b"%d %d\n%b" % (seq, ack, data[at:end])
            if end - at > self.FRAME_BYTES + self.LONG_LINE_BYTES:
                frames.append((BINARY, self.PLAIN + body))
            else:
                frames.append((BINARY, self.DEFLATED + self._compress(body)))
            if end < len(data):
                seq += data.count(b"\n", at, end)
            at = end
        return frames

    def encode_plain(self, batch: Batch, ack: int) -> Frame:
        return BINARY, b"%b%d %d\n%b" % (self.PLAIN, batch.seq, ack, batch.data)

    def decode(self, opcode: int, payload: bytes) -> Decoded:
        if opcode != BINARY:
            return super().decode(opcode, payload)
        try:
            body = payload
            start = 1
            if payload[:1] == self.DEFLATED:
                body = self._decompress(payload[1:])
                start = 0
            end = body.index(b"\n", start, ENVELOPE_BYTES)
            seq, ack = body[start:end].split(b" ")
            data = body[end + 1 :]
            if body[-1:] != b"\n":
                raise Violation("a batch does not end with a whole line")
            return int(ack), Batch(int(seq), lines.count(data), data)
        except (ValueError, _ZlibError) as error:
            raise Violation(f"unreadable batch: {error}") from error

    def _compress(self, body: bytes) -> bytes:
        packed: bytes = self._deflate.compress(body) + self._deflate.flush(zlib.Z_SYNC_FLUSH)
        return packed[: -len(self._FLUSH_TAIL)]

    def _decompress(self, packed: bytes) -> bytes:
        body = self._inflate.decompress(packed + self._FLUSH_TAIL, self.MAX_INFLATED_BYTES)
        if self._inflate.unconsumed_tail or self._inflate.eof:
            raise Violation("a batch is too long, or ends the stream")
        return body


class Record(msgspec.Struct):
    """One step of a side stream."""

    seq: int
    data: bytes


class Receipt(msgspec.Struct):
    size: int  # the bytes that were read from this socket
    record: int  # the last that has been taken


class Piece(msgspec.Struct):
    """Part of a long line."""

    slot: int
    size: int  # of the whole line
    offset: int
    seq: int  # the line's number, in its last piece
    data: bytes

    @property
    def is_last(self) -> bool:
        return self.offset + len(self.data) == self.size


class StreamsCodec(BatchCodec):
    """`actp.streams.v1`."""

    name = "actp.streams.v1"

    RECORD = 2
    RECEIPT = 3
    PLAIN_PIECE = 4
    DEFLATED_PIECE = 5
    _PIECE_HEAD = struct.Struct("!BBIIQ")
    _RECORD_HEAD = struct.Struct("!BQ")
    _RECEIPT = struct.Struct("!BQQ")

    def encode_record(self, record: Record) -> Frame:
        return BINARY, self._RECORD_HEAD.pack(self.RECORD, record.seq) + record.data

    def encode_receipt(self, receipt: Receipt) -> Frame:
        return BINARY, self._RECEIPT.pack(self.RECEIPT, receipt.size, receipt.record)

    def encode_slice(self, batch: Batch, ack: int) -> Frame:
        """Lines of at most MAX_INFLATED_BYTES, in one frame."""
        body = b"%d %d\n%b" % (batch.seq, ack, batch.data)
        return BINARY, self.DEFLATED + self._compress(body)

    def encode_piece(self, piece: Piece, *, is_slow: bool) -> Frame:
        deflates = is_slow or piece.size <= self.LONG_LINE_BYTES
        kind = self.DEFLATED_PIECE if deflates else self.PLAIN_PIECE
        head = self._PIECE_HEAD.pack(kind, piece.slot, piece.size, piece.offset, piece.seq)
        return BINARY, head + (self._compress(piece.data) if deflates else piece.data)

    def decode_any(
        self, opcode: int, payload: bytes
    ) -> Decoded | tuple[int, Record | Receipt | Piece]:
        """As `decode`, which knows only the frames of `actp.batch.v1`."""
        if opcode != BINARY or not payload or payload[0] < self.RECORD:
            return self.decode(opcode, payload)
        try:
            if payload[0] == self.RECORD:
                _, seq = self._RECORD_HEAD.unpack_from(payload)
                return 0, Record(seq, payload[self._RECORD_HEAD.size :])
            if payload[0] == self.RECEIPT:
                return 0, Receipt(*self._RECEIPT.unpack(payload)[1:])
            if payload[0] in (self.PLAIN_PIECE, self.DEFLATED_PIECE):
                kind, slot, size, offset, seq = self._PIECE_HEAD.unpack_from(payload)
                data = payload[self._PIECE_HEAD.size :]
                if kind == self.DEFLATED_PIECE:
                    data = self._decompress(data)
                return 0, Piece(slot, size, offset, seq, data)
        except (struct.error, _ZlibError) as error:
            raise Violation(f"unreadable frame: {error}") from error
        raise Violation(f"no binary frame starts with {payload[0]}")


MAX_FRAME_BYTES = lines.MAX_MESSAGE_BYTES + BatchCodec.FRAME_BYTES + (64 << 10)
_BEST_FIRST = StreamsCodec, BatchCodec, Codec
CODECS: dict[str, type[Codec]] = {codec.name: codec for codec in _BEST_FIRST}
