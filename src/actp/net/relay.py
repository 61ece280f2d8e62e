"""Makes a plain socket of a TLS one, so that a second TLS session can run inside the first."""

import selectors
import socket
import ssl
import threading
from collections.abc import Iterable
from contextlib import suppress

from actp.wire.lines import READ_BYTES

LINGER_SECONDS = 10.0  # for the far end to take what our user wrote before closing


def as_plain_socket(secure: socket.socket) -> socket.socket:
    """Takes over `secure`. A thread copies both ways, until either end closes."""
    ours, theirs = socket.socketpair()
    threading.Thread(target=_relay, args=(ours, secure), daemon=True, name="actp-relay").start()
    return theirs


class _Direction:
    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self._source = source
        self._sink = sink
        self._unsent = b""
        self.ended = False  # the source has no more, or the sink takes no more

    def advance(self) -> tuple[socket.socket, int] | None:
        """Copies one read, or a part. Returns the socket and event to wait for, if it is stuck."""
        active = self._source
        try:
            self._unsent = self._unsent or active.recv(READ_BYTES)
            if self._unsent:
                active = self._sink
                self._unsent = self._unsent[active.send(self._unsent) :]
                return None
        except ssl.SSLWantReadError:
            return active, selectors.EVENT_READ
        except ssl.SSLWantWriteError:
            return active, selectors.EVENT_WRITE
        except BlockingIOError:
            return active, selectors.EVENT_WRITE if self._unsent else selectors.EVENT_READ
        except OSError:
            pass
        self.ended = True
        return None


def _relay(near: socket.socket, far: socket.socket) -> None:
    with near, far, suppress(OSError):
        near.setblocking(False)
        far.setblocking(False)
        up = _Direction(near, far)
        down = _Direction(far, near)
        while not down.ended:
            # Once `up` has ended, the far end's last words may still be there to pass on.
            waits = [direction.advance() for direction in (up, down) if not direction.ended]
            if not all(waits):
                continue
            if up.ended and waits[0] == (far, selectors.EVENT_READ):
                return
            if not _wait(filter(None, waits)) and _is_closed(near):
                return


def _wait(waits: Iterable[tuple[socket.socket, int]]) -> bool:
    """False if nothing happened for LINGER_SECONDS."""
    events: dict[socket.socket, int] = {}
    for end, event in waits:
        events[end] = events.get(end, 0) | event
    with selectors.DefaultSelector() as selector:
        for end, event in events.items():
            selector.register(end, event)
        return bool(selector.select(LINGER_SECONDS))


def _is_closed(near: socket.socket) -> bool:
    try:
        near.send(b"")
    except BlockingIOError:
        return False
    except OSError:
        return True
    return False
