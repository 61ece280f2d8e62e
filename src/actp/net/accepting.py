"""Accepts connections, and keeps those that nobody vouches for from using up the descriptors.

A connection is *idle* unless a request of it is being served; one whose request has no valid
credentials counts as idle too. Past a limit, each new connection closes an idle one.
"""

import asyncio
import logging
import socket
import ssl
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import web

from actp.net.http import Handler

log = logging.getLogger(__name__)

HEADER_SECONDS = 10.0  # a connection that has not sent a whole request by then is closed
MAX_IDLE_CONNECTIONS = 1024
IDLE_SHARE_OF_DESCRIPTORS = 0.25
RETRY_SECONDS = 0.1  # after a failure to accept, as for want of descriptors

_MARK_IDLE = web.RequestKey[Callable[[], None]]("mark_idle")


def mark_stranger(request: web.Request) -> None:
    """The request has no valid credentials, so its connection may be closed to make room."""
    if mark_idle := request.get(_MARK_IDLE):
        mark_idle()


def _idle_limit() -> int:
    if sys.platform == "win32":
        return MAX_IDLE_CONNECTIONS
    import resource

    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    share = int(descriptors * IDLE_SHARE_OF_DESCRIPTORS)
    return share if 0 < share < MAX_IDLE_CONNECTIONS else MAX_IDLE_CONNECTIONS


@dataclass(eq=False)
class _Connection:
    protocol: web.RequestHandler
    address: str | None
    opening: asyncio.Task[None] | None = None  # lasts through the TLS handshake
    deadline: asyncio.TimerHandle | None = None  # for its first request

    @property
    def is_open(self) -> bool:
        return bool(self.protocol.transport or (self.opening and not self.opening.done()))

    def close(self) -> None:
        if self.protocol.transport:
            self.protocol.transport.abort()
        elif self.opening:
            self.opening.cancel()


class Acceptor:
    """Put `middleware` first in the application, and run `serve` for each listening socket."""

    def __init__(self) -> None:
        self._limit = _idle_limit()
        self._idle: dict[web.RequestHandler, _Connection] = {}  # longest idle first

    async def serve(
        self, listener: socket.socket, server: web.Server, context: ssl.SSLContext | None
    ) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                accepted, address = await loop.sock_accept(listener)
            except ConnectionError:
                continue
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self._make_room()
            connection = _Connection(server(), address[0] if address else None)
            connection.opening = loop.create_task(
                self._open(accepted, connection.protocol, context)
            )
            connection.deadline = loop.call_later(HEADER_SECONDS, connection.close)
            self._idle[connection.protocol] = connection
            await asyncio.sleep(0)  # in a flood, those accepted so far get their turn to speak

    async def _open(
        self, accepted: socket.socket, protocol: Any, context: ssl.SSLContext | None
    ) -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            await loop.connect_accepted_socket(lambda: protocol, accepted, ssl=context)
        except OSError:
            accepted.close()

    def _make_room(self) -> None:
        """The address with the most idle connections loses its oldest."""
        self._idle = {key: each for key, each in self._idle.items() if each.is_open}
        if len(self._idle) < self._limit:
            return
        counts = Counter(each.address for each in self._idle.values())
        busiest = max(counts, key=counts.__getitem__)
        oldest = next(each for each in self._idle.values() if each.address == busiest)
        self._idle.pop(oldest.protocol).close()

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        earlier = self._idle.pop(request.protocol, None)
        if earlier and earlier.deadline:
            earlier.deadline.cancel()
        connection = _Connection(request.protocol, request.remote)
        mark_idle: Callable[[], None] = partial(self._mark_idle, connection)
        request[_MARK_IDLE] = mark_idle
        try:
            return await handler(request)
        finally:
            mark_idle()

    def _mark_idle(self, connection: _Connection) -> None:
        if connection.is_open:
            self._idle[connection.protocol] = connection
