"""`actp login`: shows what the agent's own login on the server prints, and passes on a code."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import parse_qs, urlsplit

from actp.client.bridge import StreamsBridge
from actp.client.streams import BlockingStream
from actp.client.target import Target
from actp.client.text import plain, warn
from actp.errors import ActpError, StreamReset
from actp.wire import forwarding, lines
from actp.wire.jsontext import dig, text

# Colours, and the marks around a link. `plain` would leave their parameters behind.
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")


def log_in(target: Target, agent: str) -> None:
    """Raises ActpError unless the login has succeeded."""
    bridge = StreamsBridge(target, agent, on_status=warn)
    bridge.start()
    try:
        stream = bridge.open_stream(forwarding.LOGIN, {"agent": agent})
        threading.Thread(target=_send_typed, args=(stream,), daemon=True).start()
        status = _show(stream)
    except StreamReset as error:
        again = ". Log in again." if error.code in ("restarted", "away") else ""
        raise ActpError(f"{error}{again}") from None
    finally:
        bridge.close()
    if status != 0:
        raise ActpError(f"{agent} is not logged in: its login on {target.name} failed")
    warn(f"{agent} is now logged in on {target.name}")


def _show(stream: BlockingStream) -> object:
    """Returns the login's exit status, or None."""
    for message in _lines(stream):
        if note := text(message, "note"):
            warn(note)
        print(plain(_ESCAPES.sub("", text(message, "output"))), end="", flush=True)
        if (status := dig(message, "exit")) is not None:
            return status
    return None


def _lines(stream: BlockingStream) -> Iterator[bytes]:
    splitter = lines.LineSplitter()
    while data := stream.read():
        if whole := splitter.feed(data):
            yield from lines.split(whole)


def _send_typed(stream: BlockingStream) -> None:
    """Python's own stdin would hold a lock, which it needs again to exit."""
    with suppress(OSError, StreamReset), open(os.dup(0), "rb", buffering=0) as typed:
        for line in typed:
            if entered := line.decode(errors="replace").strip():
                stream.write(f"{_code_in(entered)}\n".encode())


def _code_in(entered: str) -> str:
    """A user may paste the address that the browser ended on, in place of CODE#STATE."""
    with suppress(ValueError, KeyError):
        address = urlsplit(entered)
        if address.scheme in ("http", "https"):
            query = parse_qs(address.query)
            return f"{query['code'][0]}#{query['state'][0]}"
    return entered
