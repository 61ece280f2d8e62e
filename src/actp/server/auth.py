"""Checks the token of each HTTP request."""

import asyncio
import hmac
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from aiohttp import web

from actp.config.tokens import Token, hash_token
from actp.errors import Refused
from actp.net.accepting import mark_stranger
from actp.net.http import Handler, bearer
from actp.server.context import TOKEN, Context, context

FREE_FAILURES = 5
DELAY_STEP_SECONDS = 0.25  # for each failure after those
MAX_DELAY_SECONDS = 4.0
FORGIVE_SECONDS = 60.0
MAX_ADDRESSES = 10_000

TokenSource = Callable[[web.Request], str]


class Routes(web.RouteTableDef):
    """A route table that says where each handler's token may come from, besides the header."""

    def __init__(self) -> None:
        super().__init__()
        self.token_sources: dict[object, TokenSource | None] = {}

    def token_from(self, source: TokenSource | None) -> Callable[[Handler], Handler]:
        """Marks a handler whose token may also come from `source`. With None, it needs no token."""

        def mark(handler: Handler) -> Handler:
            self.token_sources[handler] = source
            return handler

        return mark


def find_token(server: Context, text: str) -> Token | None:
    # So that a token works, or stops working, the moment that its command ends.
    server.reloader.refresh()
    digest = hash_token(text).encode()
    for token in server.rules.tokens.values():
        matches = hmac.compare_digest(token.hash.encode(), digest)
        if text and matches and not token.expired(time.time()):
            return token
    return None


class Gate:
    """Lets in requests with a valid token.

    Only refusals are slowed. Behind a tunnel everybody has one address, so anything stricter would
    let a stranger lock the owner out.
    """

    def __init__(self, tables: Iterable[Routes] = ()) -> None:
        self._token_sources: dict[object, TokenSource | None] = {}
        for table in tables:
            self._token_sources |= table.token_sources
        self._failures: dict[str | None, tuple[int, float]] = {}

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        source = self._token_sources.get(request.match_info.handler, bearer)
        if source is None:
            mark_stranger(request)
        elif TOKEN not in request:  # a fleet's request has been given its token
            token = find_token(context(request), bearer(request) or source(request))
            if token is None:
                await self.refuse(request)
            request[TOKEN] = token
        return await handler(request)

    async def refuse(self, request: web.Request) -> NoReturn:
        mark_stranger(request)
        await asyncio.sleep(self._delay(request.remote))
        raise Refused(401, "unauthorized", "missing or invalid token")

    def _delay(self, address: str | None) -> float:
        now = time.monotonic()
        count, last = self._failures.pop(address, (0, now))
        count = 1 if now - last > FORGIVE_SECONDS else count + 1
        self._failures[address] = count, now
        if len(self._failures) > MAX_ADDRESSES:
            del self._failures[next(iter(self._failures))]
        return min(max(0, count - FREE_FAILURES) * DELAY_STEP_SECONDS, MAX_DELAY_SECONDS)
