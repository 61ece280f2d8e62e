"""Limits sockets that show sessions without a link, which `max_links` therefore does not count."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from actp.config.tokens import Token
from actp.errors import Refused
from actp.server.context import Context

SPARE_SOCKETS = 32  # for each token, beyond its `max_links`: lost ones take a while to be noticed


class Viewers:
    """The open AHP and chat sockets of one server."""

    def __init__(self, server: Context) -> None:
        self._server = server
        self._sockets: Counter[str] = Counter()  # by token name

    @contextmanager
    def counted(self, token: Token) -> Iterator[None]:
        """Count a socket while it is open. Raises Refused if the token has too many."""
        limit = token.max_links + SPARE_SOCKETS
        if self._sockets[token.name] >= limit:
            raise Refused(
                429,
                "too_many_sockets",
                f"token {token.name} is at its limit of {limit} AHP clients and chat pages. "
                f"Close some, or raise its `max_links` on {self._server.rules.host}.",
            )
        self._sockets[token.name] += 1
        try:
            yield
        finally:
            self._sockets[token.name] -= 1


VIEWERS = web.AppKey("viewers", Viewers)


def is_in_force(token: Token, in_force: dict[str, Token], now: float) -> bool:
    """Whether the token has been neither revoked nor replaced, and has not expired."""
    current = in_force.get(token.name)
    return current is not None and current.hash == token.hash and not current.expired(now)
