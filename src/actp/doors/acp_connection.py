"""One connection of the Streamable HTTP transport. It outlives its requests, and the server.

An event's id is its line's number on the link's channel. The client never acknowledges, so the
latest lines stay in the journal, for a stream that is reopened with `Last-Event-ID`.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from aiohttp import web

from actp.core.records import Link
from actp.doors.acp_messages import translation
from actp.errors import Refused
from actp.net.socket import CLOSE_SECONDS, DOWNLOAD_SECONDS
from actp.server.context import Context
from actp.server.hub import Hub
from actp.wire import lines, rpc, websocket
from actp.wire.channel import Batch
from actp.wire.translation import Translation

DOOR = "acp-http"
KEEPALIVE_SECONDS = 15.0
OPENING_SECONDS = 2.0  # from `initialize` to the first stream, however short `reopen_grace` is
KEPT_BYTES = 32 << 20  # of lines already written: more than the network can hold on their way
SEGMENT_BYTES = 256 << 10  # kept lines are acknowledged in segments of this size
MAX_STREAMS = 1024  # for each connection
MAIN = ""  # the connection's own stream, among those of sessions


@dataclass
class _Segment:
    """Consecutive lines that were written, and are kept for a stream that is reopened."""

    last: int = 0
    size: int = 0


class Stream:
    """A request that waits for lines."""

    def __init__(self, request: web.Request) -> None:
        self.woken = asyncio.Event()
        self.written_at = time.monotonic()
        self._request = request

    @property
    def open(self) -> bool:
        return self._request.transport is not None and not self._request.transport.is_closing()

    @property
    def unsent_bytes(self) -> int:
        transport = self._request.transport
        return transport.get_write_buffer_size() if transport and self.open else 0

    def abort_when_stalled(self, unsent_before: int | None = None) -> None:
        """A client that is still downloading may finish."""
        unsent = self.unsent_bytes
        if unsent and (unsent_before is None or unsent < unsent_before):
            asyncio.get_running_loop().call_later(DOWNLOAD_SECONDS, self.abort_when_stalled, unsent)
        elif unsent or unsent_before is None:
            self.abort()

    def abort(self) -> None:
        if self._request.transport:
            self._request.transport.abort()
        self.woken.set()

    async def wait(self) -> None:
        await self.woken.wait()
        self.woken.clear()


class HttpConnection:
    """Make it with `open` or `recover`, and `touch` it with each request."""

    def __init__(self, hub: Hub, link: Link, cursor: int | None) -> None:
        self.link = link
        self.paths = Translation()
        self._hub = hub
        self._channel = hub.channel(link)
        self._streams: dict[str, Stream] = {}
        self._cursor = cursor  # the last line written; unknown after a restart
        self._answered = 0  # the line that went in the answer to a POST
        self._next: Batch | None = None
        self._kept: deque[_Segment] = deque()
        self._used_at = time.monotonic()
        self._ended = False
        hub.ports[link.id] = self

    @classmethod
    def open(cls, server: Context, link: Link) -> Self:
        server.links.assign(link, DOOR, door_is_client=False)
        return cls(server.hub, link, 0)

    @classmethod
    def recover(cls, server: Context, link: Link) -> None:
        with server.hub.reading():
            cls(server.hub, link, None)._find_answer()
        server.links.mark_attached(link)

    def touch(self, request: web.Request) -> None:
        self._used_at = time.monotonic()
        if not self.paths.changes_anything:  # `?cwd=` is not journalled; every request has it
            self.paths = translation(request)

    # From the client

    async def send(self, line: bytes) -> bool:
        """True once the line is in the journal; False if the link has ended."""
        await self._hub.writable.wait()
        if self._ended:
            return False
        self._hub.receive(self.link, line + b"\n")
        await self._hub.writable.wait()
        return True

    async def initialize(self, stream: Stream, line: bytes) -> rpc.Message | None:
        """The answer, unless the client or the link goes first. Other lines wait for a stream."""
        with self.reading(stream, MAIN, None):
            await self.send(line)
            while self._serves(stream):
                if (batch := self._take()) is None:
                    await stream.wait()
                elif answer := self._answer_in(batch):
                    self._next = None
                    self._cursor = 1 if self._answered == 1 else 0  # earlier lines are still owed
                    return answer
        return None

    def _answer_in(self, batch: Batch) -> rpc.Message | None:
        """The answer to `initialize` is a link's first: nothing else can be asked before it."""
        for seq, text in enumerate(lines.split(websocket.as_text(batch.data)), batch.seq):
            if (message := rpc.parse(text)) and not message.method:
                self._answered = seq
                return message
        return None

    def _find_answer(self) -> None:
        """Find it again after a restart, unless the first lines have been deleted."""
        seq = 1
        while not self._channel.acked and (batch := self._channel.read(seq)):
            if self._answer_in(batch):
                return
            seq = batch.last + 1

    # To the client

    @contextmanager
    def reading(self, stream: Stream, session: str, cursor: int | None) -> Iterator[None]:
        """Raises Refused. With a cursor, the stream takes over from one that may be half dead."""
        older = self._streams.get(session)
        if older and older.open and cursor is None:
            message = "this stream is open already; send Last-Event-ID to take it over"
            raise Refused(409, "stream_open", message)
        if not older and len(self._streams) >= MAX_STREAMS:
            message = f"a connection may have {MAX_STREAMS} streams; close some"
            raise Refused(429, "too_many_streams", message)
        if session == MAIN:
            self._seek(self._cursor if cursor is None else cursor)
        if older:
            older.abort()
        self._streams[session] = stream
        try:
            yield
        finally:
            if self._streams.get(session) is stream:
                del self._streams[session]
                self._used_at = time.monotonic()

    def _seek(self, cursor: int | None) -> None:
        if cursor is None or not self._channel.can_resume_from(cursor):
            message = (
                "the stream can go on only from a recent event, named by Last-Event-ID. "
                "Otherwise initialize again, and load the session."
            )
            raise Refused(409, "cursor_lost", message)
        self._cursor = cursor
        self._next = None

    async def events(self, stream: Stream, session: str) -> AsyncIterator[bytes]:
        # Even a client that is cut off before its first message needs an id to come back with.
        yield b"id: %d\n\n" % (self._cursor or 0) if session == MAIN else b":\n\n"
        while self._serves(stream):
            if session == MAIN and (batch := self._take()):
                yield self._encode(batch)
                await asyncio.sleep(0)  # a long backlog must not keep the loop to itself
            elif time.monotonic() - stream.written_at >= KEEPALIVE_SECONDS:
                yield b":\n\n"
            else:
                await stream.wait()
                continue
            stream.written_at = time.monotonic()

    def _serves(self, stream: Stream) -> bool:
        return stream.open and not self._ended

    def _encode(self, batch: Batch) -> bytes:
        texts = self.paths.to_client(lines.split(websocket.as_text(batch.data)))
        return b"".join(
            b"id: %d\ndata: %b\n\n" % (seq, text)
            for seq, text in enumerate(texts, batch.seq)
            if seq != self._answered
        )

    def _take(self) -> Batch | None:
        self._hub.flush(self.link.id)
        batch = self._next
        self._next = None
        if batch:
            self._cursor = batch.last
            self._retain(batch)
        return batch

    def _retain(self, batch: Batch) -> None:
        kept = self._kept
        if kept and batch.last <= kept[-1].last:
            return  # it is being written again
        if not kept or kept[-1].size >= SEGMENT_BYTES:
            kept.append(_Segment())
            limit = min(KEPT_BYTES, self._hub.rules.server.spool_limit // 4)
            while sum(segment.size for segment in kept) - kept[0].size > limit:
                self._channel.acknowledge(kept.popleft().last)
        kept[-1].last = batch.last
        kept[-1].size += len(batch.data)

    # Port

    def flush(self) -> None:
        stream = self._streams.get(MAIN)
        if stream and self._next is None and self._cursor is not None:
            self._next = self._channel.read(self._cursor + 1)
            if self._next:
                stream.woken.set()

    def tick(self) -> None:
        now = time.monotonic()
        grace = self._hub.rules.server.reopen_grace
        for stream in self._streams.values():
            if not stream.open or now - stream.written_at >= KEEPALIVE_SECONDS:
                stream.woken.set()
        if MAIN not in self._streams and now - self._used_at >= max(grace, OPENING_SECONDS):
            self._hub.leave(self.link)

    def pause(self, paused: bool) -> None:
        pass  # `send` waits

    def end(self, code: str, message: str) -> None:
        self._ended = True
        for stream in self._streams.values():
            stream.woken.set()
        asyncio.get_running_loop().call_later(CLOSE_SECONDS, self._abort_unread)

    def _abort_unread(self) -> None:
        for stream in self._streams.values():
            stream.abort_when_stalled()
