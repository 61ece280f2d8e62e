"""Where a phone finds the chat page."""

from urllib.parse import urlencode, urlsplit

from actp.errors import Refused
from actp.server.context import Context
from actp.wire.addresses import is_loopback


def _base(server: Context) -> str:
    return server.settings.public_url or server.public_url or server.url


def chat_url(server: Context, **place: str) -> str:
    """`place` goes in the fragment, which neither proxies nor link previews see.

    It is "" for a server that has no port.
    """
    if not urlsplit(_base(server)).netloc:
        return ""
    return f"{_base(server).partition('#')[0].rstrip('/')}/chat#{urlencode(place)}"


def obstacle(server: Context) -> str:
    """What will stand between a phone and the page, if anything. Raises Refused."""
    parts = urlsplit(_base(server))
    if not parts.netloc:
        raise Refused(
            409,
            "no_port",
            "this server has no port (`listen: off`), so no browser can reach it. In its settings, "
            "set `listen: 127.0.0.1:7860` and turn on a tunnel; then restart it.",
        )
    if is_loopback(parts.hostname or ""):
        return (
            "A phone cannot reach this address: it works only in a browser on this machine. "
            "Turn on a tunnel, or set `public_url` to the address of your own proxy."
        )
    if parts.fragment:
        return (
            "The phone must be on this machine's network, and its browser will warn about the "
            "server's self-made certificate. A tunnel, or a certificate of your own, avoids both."
        )
    if parts.scheme == "http":
        raise Refused(
            409,
            "not_encrypted",
            f"{parts.netloc} is not encrypted, so the phone's token would travel in clear text. "
            "Turn on a tunnel, or set `public_url` to the https address of your TLS proxy.",
        )
    return ""
