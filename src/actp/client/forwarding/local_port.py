"""Listens on this machine's loopback, and carries each connection on a stream."""

import errno
import select
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, suppress

from actp.client.streams import READ_BYTES, BlockingStream
from actp.errors import ActpError, StreamReset
from actp.wire import forwarding

NEARBY_PORTS = 20  # that are tried before the system picks one
FIRST_USER_PORT = 1024
LOW_PORT_SHIFT = 8000  # 80 becomes 8080
CLOSE_POLL_SECONDS = 0.5
LINGER_SECONDS = 2.0
REPEAT_SECONDS = 5.0  # between two reports of one failure
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
_RESET_ON_CLOSE = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)


def listen_at(port: int) -> list[socket.socket]:
    """On both loopback addresses, since `localhost` may mean either. Raises OSError."""
    listening = []
    with ExitStack() as on_failure:
        for host in forwarding.LOOPBACKS:
            try:
                listening.append(on_failure.enter_context(_listen(host, port)))
            except OSError as error:
                if not (listening and error.errno in _NO_IPV6):
                    raise
            port = listening[0].getsockname()[1]
        on_failure.pop_all()
    return listening


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port and sys.platform != "linux":
        # Here, listening on loopback would succeed and hide a program that listens everywhere.
        with socket.socket(family) as probe:
            if sys.platform != "win32":
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("", port))
    return socket.create_server((host, port), family=family)


def listen_near(port: int, avoid: Container[int] = ()) -> list[socket.socket]:
    """On that port if it is free, else on another. Raises ActpError."""
    for candidate in _candidates(port):
        if candidate not in avoid:
            with suppress(OSError):
                return listen_at(candidate)
    raise ActpError(f"this machine has no free port for port {port}; close some programs")


def _candidates(port: int) -> Iterator[int]:
    first = port if port >= FIRST_USER_PORT else port + LOW_PORT_SHIFT
    yield from (n for n in range(first, first + NEARBY_PORTS) if n in forwarding.PORT_NUMBERS)
    yield from [0] * NEARBY_PORTS  # the port picked for IPv4 may be taken for IPv6


class LocalPort:
    """Takes over `listening`. `say` gets the reason why a connection was refused."""

    def __init__(
        self,
        listening: list[socket.socket],
        open_stream: Callable[[], BlockingStream],
        say: Callable[[str], None],
    ) -> None:
        self.port: int = listening[0].getsockname()[1]
        self._open_stream = open_stream
        self._say = say
        self._last_report = ""
        self._reported_at = 0.0
        self._closed = threading.Event()
        self._accepting = threading.Thread(target=self._accept, args=(listening,), daemon=True)
        self._accepting.start()

    def close(self) -> None:
        """Frees the port. Open connections go on."""
        self._closed.set()
        self._accepting.join()

    def _accept(self, listening: list[socket.socket]) -> None:
        with ExitStack() as closing:
            for listener in listening:
                closing.enter_context(listener).setblocking(False)
            while not self._closed.is_set():
                for listener in select.select(listening, [], [], CLOSE_POLL_SECONDS)[0]:
                    try:
                        connection, _ = listener.accept()
                    except (BlockingIOError, ConnectionError):
                        continue
                    except OSError:  # out of descriptors
                        time.sleep(CLOSE_POLL_SECONDS)
                        continue
                    threading.Thread(target=self._carry, args=(connection,), daemon=True).start()

    def _carry(self, connection: socket.socket) -> None:
        with connection:
            try:
                connection.setblocking(True)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._open_stream() as stream:
                    _splice(stream, connection)
            except StreamReset as failure:
                self._report(failure)
                with suppress(OSError):  # a plain close would pass for the end of the data
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            except OSError:
                pass  # the program here has gone

    def _report(self, failure: StreamReset) -> None:
        words = str(failure)
        now = time.monotonic()
        is_news = words != self._last_report or now - self._reported_at > REPEAT_SECONDS
        if is_news and failure.code in ("refused", "forbidden", "too_many_streams"):
            self._last_report = words
            self._reported_at = now
            self._say(words)


def _splice(stream: BlockingStream, connection: socket.socket) -> None:
    """Returns when both directions have ended. Raises StreamReset or OSError."""
    sent = threading.Event()
    sending = threading.Thread(target=_to_stream, args=(connection, stream, sent), daemon=True)
    sending.start()
    try:
        while data := stream.read():
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        sent.wait()
        sending.join(LINGER_SECONDS)
    except OSError:
        sent.wait(LINGER_SECONDS)  # a program may write, and close without reading
        raise
    finally:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RD)  # wakes the other thread


def _to_stream(connection: socket.socket, stream: BlockingStream, sent: threading.Event) -> None:
    with suppress(OSError, StreamReset):
        while data := connection.recv(READ_BYTES):
            stream.write(data)
    stream.write_eof()
    sent.set()
    with suppress(OSError):  # closing with unread input would drop what we have yet to deliver
        while connection.recv(READ_BYTES):
            pass
