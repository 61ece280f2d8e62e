"""Sockets that can show sessions with no link, so that the switchboard does not guard them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from actp.config.tokens import Token
from actp.errors import Refused
from actp.server.context import Context

SPARE_SOCKETS = 32  # for each token, beyond its `max_links`: lost ones take a while to be noticed

_open: WeakKeyDictionary[Context, Counter[str]] = WeakKeyDictionary()


@contextmanager
def counted(server: Context, token: Token) -> Iterator[None]:
    """Around a socket's life. Raises Refused if the token has too many."""
    sockets, limit = _open.setdefault(server, Counter()), token.max_links + SPARE_SOCKETS
    if sockets[token.name] >= limit:
        raise Refused(
            429,
            "too_many_sockets",
            f"token {token.name} is at its limit of {limit} AHP clients and chat pages. "
            f"Close some, or raise its `max_links` on {server.rules.host}.",
        )
    sockets[token.name] += 1
    try:
        yield
    finally:
        sockets[token.name] -= 1


def is_in_force(token: Token, in_force: dict[str, Token], now: float) -> bool:
    current = in_force.get(token.name)
    return current is not None and current.hash == token.hash and not current.expired(now)
