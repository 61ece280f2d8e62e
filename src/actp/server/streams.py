"""Side streams on the event loop: serves those that clients open, and opens others to them."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Self

from actp.config.tokens import Token
from actp.core.records import Link
from actp.errors import ActpError, Refused, StreamReset
from actp.server.hub import Hub
from actp.wire import streams
from actp.wire.connection import TICK_SECONDS
from actp.wire.jsontext import Json
from actp.wire.multiplexed import LinkEnd

log = logging.getLogger(__name__)

AWAY_SECONDS = 600.0  # streams wait this long for a client that has lost its socket
MAX_STREAM_LINKS = 32  # of one token, that carry only streams
READ_BYTES = 256 << 10


class Stream:
    """Close it when done, as `with` does. `params` from a client are untrusted."""

    def __init__(self, link: "StreamLink", state: streams.Stream) -> None:
        self.link = link
        self.service = state.service
        self.params = state.params
        self._state = state
        self._changed = asyncio.Event()
        state.on_change = self._changed.set

    @property
    def token(self) -> Token:
        return self.link.token

    async def read(self, most: int = READ_BYTES) -> bytes:
        """Waits for some bytes. Returns none at the end of the stream. Raises StreamReset."""
        while (data := self._state.read(most)) is None:
            await self._wait()
        return data

    async def write(self, data: bytes) -> None:
        """Waits while the other end is behind. One task writes at a time. Raises StreamReset."""
        rest = memoryview(data)
        while rest := rest[self._state.write(rest) :]:
            await self._wait()

    def write_eof(self) -> None:
        """Ends our direction. Reading goes on."""
        self._state.write_eof()

    def close(self) -> None:
        """What was written is still sent."""
        self._state.close()

    def reset(self, code: str, message: str) -> None:
        """Ends both directions at once. The other end's calls raise StreamReset with these."""
        self._state.reset(code, message)

    async def wait_reset(self) -> StreamReset:
        """For an owner that is neither reading nor writing. Returns the reason."""
        while self._state.failure is None:
            await self._wait()
        return StreamReset(*self._state.failure)

    async def _wait(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._state.finish(error, "the server gave up this stream; its log may have the cause")


Service = Callable[[Stream], Awaitable[None]]


class StreamLink:
    """One client's side streams. `record` is None for a link that carries only streams."""

    def __init__(self, token: Token, record: Link | None) -> None:
        self.token = token  # follows changes to its settings
        self.record = record
        self.services: frozenset[str] = frozenset()  # that the client says it serves
        self.epoch = secrets.token_hex(8)  # tells the client whether we still have its streams
        self.end = LinkEnd(dials=False)
        self.multiplexer = self.end.streams
        self.multiplexer.on_output = self._flush_soon
        self.away_since = time.monotonic()
        self.ended: tuple[str, str] | None = None
        self._flush: Callable[[], None] | None = None
        self._flush_due = False

    @property
    def attached(self) -> bool:
        """Whether the client has a socket now. While it has none, its streams wait."""
        return self._flush is not None

    def open(self, service: str, params: Json | None = None) -> Stream:
        """Does not wait for the client, whose refusal comes as a reset. Raises StreamReset."""
        if self.ended:
            raise StreamReset(*self.ended)
        return Stream(self, self.multiplexer.open(service, params or {}))

    # For the door

    def attach(self, flush: Callable[[], None], services: frozenset[str]) -> None:
        self._flush = flush
        self.services = services

    def is_attached_to(self, flush: Callable[[], None]) -> bool:
        return self._flush == flush

    def detach(self, flush: Callable[[], None]) -> None:
        """Does nothing if a newer socket has attached."""
        if self.is_attached_to(flush):
            self._flush = None
            self.away_since = time.monotonic()

    def _flush_soon(self) -> None:
        if self._flush and not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush_now)

    def _flush_now(self) -> None:
        self._flush_due = False
        if self._flush:
            self._flush()


class Streams:
    def __init__(self, hub: Hub) -> None:
        self.services: dict[str, Service] = {}
        self._hub = hub
        self._links: dict[tuple[str, str], StreamLink] = {}  # by token hash and the link's secret
        self._handlers: set[asyncio.Task[None]] = set()

    def of(self, link: Link) -> StreamLink | None:
        """None if its client has no side streams, or has been away too long or since a restart."""
        return self._links.get((link.token_hash, link.secret))

    def open(self, link: Link, service: str, params: Json | None = None) -> Stream:
        """Opens a stream to the client of `link`. Raises StreamReset."""
        found = self.of(link)
        if found is None:
            raise StreamReset("unavailable", "the client is away, or cannot carry side streams")
        return found.open(service, params)

    # For the door

    def admit(self, token: Token, secret: str, record: Link | None) -> StreamLink:
        """The streams of the link with this secret, which may be new. Raises Refused."""
        key = token.hash, secret
        if key not in self._links:
            if record is None:
                self._make_room(token)
            link = StreamLink(token, record)
            link.multiplexer.on_open = lambda state: self._start_handler(link, state)
            self._links[key] = link
        return self._links[key]

    def end(self, link: StreamLink, code: str, message: str) -> None:
        self._links = {key: other for key, other in self._links.items() if other is not link}
        link.ended = code, message
        link.multiplexer.on_open = streams.refuse
        link.multiplexer.end(code, message)

    async def keep_time(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                for link in list(self._links.values()):
                    self._review(link)
        finally:
            for link in self._links.values():
                link.multiplexer.on_output = lambda: None  # the next server's epoch resets them
            for handler in self._handlers:
                handler.cancel()

    def _review(self, link: StreamLink) -> None:
        token = self._hub.rules.tokens.get(link.token.name)
        if token is None or token.hash != link.token.hash or token.expired(time.time()):
            self.end(link, "link_ended", "the token was revoked or has expired")
        elif link.record and link.record.state == "left":
            self.end(link, "link_ended", "the client's link has ended")
        elif not link.attached and time.monotonic() - link.away_since > AWAY_SECONDS:
            self.end(link, "away", "the client was away for too long")
        else:
            link.token = token

    def _make_room(self, token: Token) -> None:
        own = [k for k in self._links.values() if k.token.hash == token.hash and not k.record]
        if len(own) < MAX_STREAM_LINKS:
            return
        away = [link for link in own if not link.attached]
        if not away:
            limit = f"its limit of {MAX_STREAM_LINKS} links for streams"
            raise Refused(429, "too_many_links", f"token {token.name} is at {limit}; close some")
        self.end(min(away, key=lambda link: link.away_since), "away", "the client was away")

    def _start_handler(self, link: StreamLink, state: streams.Stream) -> None:
        service = self.services.get(state.service)
        if service is None:
            advice = "upgrade actp there, or check its settings"
            state.reset("unknown_service", f"the server does not offer {state.service!r}; {advice}")
            return
        handler = asyncio.create_task(_handle(service, Stream(link, state)))
        self._handlers.add(handler)
        handler.add_done_callback(self._handlers.discard)


async def _handle(service: Service, stream: Stream) -> None:
    try:
        with stream:
            await service(stream)
    except ActpError:
        pass  # the client has been told
    except Exception:
        log.exception("the service %s failed", stream.service)
