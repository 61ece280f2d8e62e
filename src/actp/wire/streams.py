"""Side streams: many byte streams between two ends, each with its own window. Both ends run this.

What the streams do becomes records on one `Channel`, so each arrives once and in order across any
number of sockets. A record gets its number only as it is sent, which lets the streams take turns.
Nothing is stored. No I/O and no clock; docs/reference/wire.md has the format.
"""

import struct
from collections import deque
from collections.abc import Callable

from actp.errors import ActpError, StreamReset
from actp.wire.channel import Batch, Channel
from actp.wire.jsontext import Json, encode, text, value
from actp.wire.websocket import Violation

OPEN, DATA, CREDIT, END, RESET = range(5)
HEAD = struct.Struct("!BQ")  # a record's kind, and its stream

MAX_STREAMS = 128  # that one end has opened and that are not yet closed
FIRST_WINDOW_BYTES = 128 << 10
MAX_WINDOW_BYTES = 2 << 20  # a window grows to this as its reader keeps up
SHARED_WINDOW_BYTES = 16 << 20  # for the growth of all the windows together
SEND_BUFFER_BYTES = 256 << 10  # of one stream
MAX_UNACKED_BYTES = 8 << 20
MAX_OPEN_BYTES = 16 << 10  # a service's name and parameters, as JSON
MAX_REASON_CHARACTERS = 1000
MAX_UNSENT_RECORDS = 4096  # for an end that opens streams and never reads the refusals
CREDIT_BYTES = 4  # the size of the number in a CREDIT record


class Stream:
    """One end of a stream. Its owner must `close` or `reset` it, whatever the other end does."""

    def __init__(self, multiplexer: "Multiplexer", id: int, service: str, params: Json) -> None:
        self.id = id
        self.service = service
        self.params = params
        self.failure: tuple[str, str] | None = None  # the code and message of its reset
        self.on_change: Callable[[], None] = lambda: None  # a read or write may now get further
        self._multiplexer = multiplexer
        self._unsent = bytearray()
        self._credit = FIRST_WINDOW_BYTES  # how much more we may send
        self._writing_ended = False
        self._end_sent = False
        self._closed = False
        self._unread = bytearray()
        self._window = FIRST_WINDOW_BYTES
        self._owed = 0  # bytes that were read, and not yet given back as credit
        self._end_received = False

    # For the owner

    @property
    def readable(self) -> bool:
        """Whether `read` would give bytes, the end or an error."""
        return bool(self._unread or self.failure) or self._end_received or self._closed

    def read(self, most: int) -> bytes | None:
        """Returns None if nothing has come yet, and no bytes at the end of the stream.

        Raises StreamReset, but only after all that arrived before the reset has been read.
        """
        if self._unread:
            data = bytes(self._unread[:most])
            del self._unread[:most]
            self._give_credit(len(data))
            return data
        if self._end_received:
            return b""
        self._require_open()
        return None

    def write(self, data: bytes | bytearray | memoryview) -> int:
        """Takes as much as fits in the buffer, and returns that size. Raises StreamReset."""
        self._require_open()
        if self._writing_ended:
            raise StreamReset("closed", "this end of the stream has finished writing")
        taken = data[: SEND_BUFFER_BYTES - len(self._unsent)]
        self._unsent += taken
        self._multiplexer._schedule(self)
        return len(taken)

    def write_eof(self) -> None:
        """Ends our direction, after all that was written. Reading goes on."""
        self._writing_ended = True
        self._multiplexer._schedule(self)

    def close(self) -> None:
        """What was written is still sent. If the other end writes more, it gets a reset."""
        self._closed = True
        self._unread.clear()
        if self.failure or self._end_sent:
            self.reset("closed", "the stream was closed")
        else:
            self.write_eof()
            self.on_change()

    def reset(self, code: str, message: str) -> None:
        """Ends both directions at once. What is unsent or unread here is dropped."""
        message = message[:MAX_REASON_CHARACTERS]
        if not self.failure and not (self._end_sent and self._end_received):
            self._multiplexer._queue_reset(self.id, code, message)
        self._unread.clear()
        self._end_received = False
        self._fail(code, message)
        self._multiplexer._forget(self)

    def finish(self, error: BaseException | None, generic_message: str) -> None:
        """Closes the stream, or resets it if its owner has failed with `error`."""
        if error is None:
            self.close()
        elif isinstance(error, ActpError):
            self.reset(getattr(error, "code", "failed"), str(error))
        else:  # its text may hold what the other end should not see
            self.reset("failed", generic_message)

    def _require_open(self) -> None:
        if self.failure:
            raise StreamReset(*self.failure)
        if self._closed:
            raise StreamReset("closed", "the stream was closed")

    def _give_credit(self, size: int) -> None:
        self._owed += size
        if self._owed < self._window // 4 or self._end_received or self.failure:
            return
        multiplexer = self._multiplexer
        growth = min(3 * self._owed, MAX_WINDOW_BYTES - self._window, multiplexer._spare_window)
        multiplexer._spare_window -= growth
        self._window += growth
        multiplexer._queue(CREDIT, self.id, (self._owed + growth).to_bytes(CREDIT_BYTES))
        self._owed = 0

    # For the multiplexer

    def _fail(self, code: str, message: str) -> None:
        self.failure = self.failure or (code, message)
        self._unsent.clear()
        if self._closed:
            self._multiplexer._forget(self)
        self.on_change()

    def _can_send(self) -> bool:
        if self._unsent:
            return self._credit > 0
        return self._writing_ended and not self._end_sent and not self.failure

    def _next_record(self, most: int) -> bytes:
        if not self._unsent:
            self._end_sent = True
            if self._closed:
                self.close()
            return HEAD.pack(END, self.id)
        size = min(most, self._credit, len(self._unsent))
        record = HEAD.pack(DATA, self.id) + self._unsent[:size]
        del self._unsent[:size]
        self._credit -= size
        self.on_change()
        return record

    def _receive(self, kind: int, body: bytes) -> None:
        if kind == DATA:
            if self._end_received or len(self._unread) + self._owed + len(body) > self._window:
                self.reset("protocol_error", "data came past the window or the end of the stream")
            elif self._closed:  # its writer must not wait for us, while we wait for it to read
                self._give_credit(len(body))
            else:
                self._unread += body
        elif kind == CREDIT:
            self._credit += int.from_bytes(body[:CREDIT_BYTES])
            self._multiplexer._schedule(self)
        elif kind == END:
            self._end_received = True
        elif kind == RESET:
            reason = _json_object(body)
            message = text(reason, "message")[:MAX_REASON_CHARACTERS]
            self._fail(text(reason, "code"), message or "the stream was reset")
        self.on_change()


class Multiplexer:
    """All the streams of one end. The end that `dials` gives its streams odd numbers."""

    def __init__(self, *, dials: bool) -> None:
        self.channel = Channel()
        self.streams: dict[int, Stream] = {}
        self.on_open: Callable[[Stream], None] = refuse  # the other end has opened one
        self.on_output: Callable[[], None] = lambda: None  # `take` may have something new
        self._parity = int(dials)
        self._last_id = self._parity
        self._records: deque[bytes] = deque()  # these go before any data
        self._turns: dict[int, Stream] = {}  # the streams that can send, next first
        self._spare_window = SHARED_WINDOW_BYTES

    def open(self, service: str, params: Json) -> Stream:
        """Does not wait for the other end, whose refusal comes as a reset. Raises StreamReset."""
        body = encode({"service": service, "params": params})
        if len(body) > MAX_OPEN_BYTES:
            limit = MAX_OPEN_BYTES >> 10
            raise StreamReset("too_big", f"a stream's parameters are over the limit of {limit} KiB")
        if self._is_full(self._parity) or len(self._records) >= MAX_UNSENT_RECORDS // 2:
            raise StreamReset(*_TOO_MANY)
        self._last_id += 2
        stream = Stream(self, self._last_id, service, params)
        self.streams[stream.id] = stream
        self._queue(OPEN, stream.id, body)
        return stream

    def open_agreed(self) -> Stream:
        """Stream 0, for two ends that both call this and need no other."""
        self.streams[0] = Stream(self, 0, "", {})
        return self.streams[0]

    def restart(self, code: str, message: str) -> None:
        """The other end has forgotten its streams. Resets all but those that it never heard of."""
        self.channel = Channel()
        self._records = deque(record for record in self._records if record[0] == OPEN)
        unheard = {HEAD.unpack_from(record)[1] for record in self._records} & self.streams.keys()
        self._records = deque(r for r in self._records if HEAD.unpack_from(r)[1] in unheard)
        for stream in list(self.streams.values()):
            if stream.id not in unheard:
                self._forget(stream)
                stream._fail(code, message)

    def end(self, code: str, message: str) -> None:
        """The other end is gone. Resets every stream."""
        self._records.clear()
        self.restart(code, message)

    def reset_unclosed(self, code: str, message: str) -> None:
        for stream in list(self.streams.values()):
            if not stream._closed:
                stream.reset(code, message)

    @property
    def has_output(self) -> bool:
        return bool(self._records or self._turns) or self.channel.sent < self.channel.queued

    def take(self, most: int) -> Batch | None:
        """The next record to send. A new one holds at most `most` bytes of data."""
        channel = self.channel
        if channel.sent == channel.queued:
            if channel.outbox.size >= MAX_UNACKED_BYTES or not (record := self._next_record(most)):
                return None
            channel.queue(record, 1)
        return channel.take(window_bytes=MAX_UNACKED_BYTES)

    def receive(self, seq: int, record: bytes) -> None:
        """Drops a record that it has had. Raises Gap or Violation, and then has not taken it."""
        if len(record) < HEAD.size:
            raise Violation("a stream's record is too short")
        if len(self._records) >= MAX_UNSENT_RECORDS:
            raise Violation("too many answers to streams are unread")
        if not self.channel.accept(Batch(seq, 1, record)):
            return
        self.channel.settle()
        kind, id = HEAD.unpack_from(record)
        body = record[HEAD.size :]
        if stream := self.streams.get(id):
            if not stream.failure:
                stream._receive(kind, body)
        elif kind == OPEN and id % 2 != self._parity:
            self._accept(id, _json_object(body))

    def _accept(self, id: int, request: Json) -> None:
        service = request.get("service")
        params = request.get("params")
        if not isinstance(service, str) or not isinstance(params, dict):
            self._queue_reset(id, "protocol_error", "a stream needs a service and parameters")
        elif self._is_full(id % 2):
            self._queue_reset(id, *_TOO_MANY)
        else:
            self.streams[id] = Stream(self, id, service, params)
            self.on_open(self.streams[id])

    def _is_full(self, parity: int) -> bool:
        return sum(id % 2 == parity for id in self.streams) >= MAX_STREAMS

    def _next_record(self, most: int) -> bytes:
        if self._records:
            return self._records.popleft()
        while self._turns:
            stream = self._turns.pop(next(iter(self._turns)))
            if stream._can_send():
                record = stream._next_record(most)
                if stream._can_send():
                    self._turns[stream.id] = stream
                return record
        return b""

    def _schedule(self, stream: Stream) -> None:
        if stream._can_send():
            self._turns[stream.id] = stream
            self.on_output()

    def _queue(self, kind: int, id: int, body: bytes) -> None:
        self._records.append(HEAD.pack(kind, id) + body)
        self.on_output()

    def _queue_reset(self, id: int, code: str, message: str) -> None:
        self._queue(RESET, id, encode({"code": code, "message": message}))

    def _forget(self, stream: Stream) -> None:
        if self.streams.get(stream.id) is stream:  # after a restart, its number may be another's
            del self.streams[stream.id]
            self._turns.pop(stream.id, None)
            self._spare_window += stream._window - FIRST_WINDOW_BYTES


_TOO_MANY = "too_many_streams", f"this link is at its limit of {MAX_STREAMS} streams; close some"


def refuse(stream: Stream) -> None:
    stream.reset("unknown_service", f"the other end does not serve {stream.service!r}")


def _json_object(body: bytes) -> Json:
    found = value(body) if len(body) <= MAX_OPEN_BYTES else None
    return found if isinstance(found, dict) else {}
