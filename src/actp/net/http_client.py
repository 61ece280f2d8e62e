"""HTTP requests and WebSocket upgrades, each on a connection from a dialler. They block.

All raise what a dialler raises: OSError, also for an answer that is not HTTP, or ActpError.
"""

import io
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin, urlsplit

from actp import __version__
from actp.net.blocking_socket import BlockingSocket
from actp.net.dialler import Dialler, ReusingDialler, TcpDialler
from actp.net.endpoint import endpoint_of
from actp.net.tcp import Deadline
from actp.wire import handshake
from actp.wire.handshake import BadResponse

if TYPE_CHECKING:
    from http.client import HTTPResponse

OK = 200
REDIRECTS = (301, 302, 303, 307, 308)
MAX_ERROR_BODY_BYTES = 64 << 10
SEND_BYTES = 64 << 10
COMMON_HEADERS = {"User-Agent": f"actp/{__version__}"}


class StatusError(OSError):
    """The response has another status than the one that was asked for."""

    def __init__(self, response: "HTTPResponse") -> None:
        super().__init__(f"HTTP {response.status} {response.reason}")
        self.status = response.status
        self.location = response.getheader("Location")
        self.body = response.read(MAX_ERROR_BODY_BYTES)


@contextmanager
def request(
    dialler: Dialler,
    method: str,
    path: str,
    headers: Mapping[str, str],
    timeout: float,
    body: bytes = b"",
) -> Iterator["HTTPResponse"]:
    """Sends a request, and yields a response of status 200. Raises StatusError.

    `timeout` is for the whole dial, and then for each read. `headers` must include Host.
    """
    headers = {**COMMON_HEADERS, **headers}
    if not isinstance(dialler, ReusingDialler):
        headers["Connection"] = "close"
    if method != "GET":
        headers["Content-Length"] = str(len(body))
    with ExitStack() as closing:
        connection = closing.enter_context(dialler.dial(Deadline(timeout)))
        connection.settimeout(timeout)
        connection.sendall(handshake.request_head(method, path, headers))
        for start in range(0, len(body), SEND_BYTES):  # `timeout` covers a whole `sendall`
            connection.sendall(body[start : start + SEND_BYTES])
        with _read_response(connection, method) as response:
            if response.status != OK:
                raise StatusError(response)
            yield response
            read_whole = response.isclosed()
            if isinstance(dialler, ReusingDialler) and read_whole and not response.will_close:
                closing.pop_all()
                dialler.keep(connection)


@contextmanager
def get(
    url: str, timeout: float, headers: Mapping[str, str] = {}, redirects: int = 0
) -> Iterator["HTTPResponse"]:
    """As `request`, following up to so many redirects. None may lead away from TLS."""
    with _reading_url():
        endpoint = endpoint_of(url)
    parts = urlsplit(url)
    path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    with_host = {"Host": endpoint.host_header, **headers}
    try:
        with request(TcpDialler(endpoint), "GET", path, with_host, timeout) as response:
            yield response
            return
    except StatusError as error:
        if not (redirects and error.status in REDIRECTS and error.location):
            raise
        with _reading_url():
            moved_to = urljoin(url, error.location)
        if endpoint.tls and not moved_to.startswith("https://"):
            raise
    with get(moved_to, timeout, headers, redirects - 1) as response:
        yield response


@contextmanager
def _reading_url() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BadResponse(f"cannot use the URL: {error}") from None


def open_websocket(
    dialler: Dialler, path: str, headers: Mapping[str, str], timeout: float
) -> tuple[BlockingSocket, dict[str, str]]:
    """Returns the socket, and the response's headers by names in lower case. Raises StatusError."""
    connection, head, early = upgrade(dialler, path, headers, timeout)
    return BlockingSocket(connection, early), head.headers


def upgrade(
    dialler: Dialler, path: str, headers: Mapping[str, str], timeout: float
) -> tuple[socket.socket, handshake.ResponseHead, bytes]:
    """The connection after a WebSocket's handshake, the response, and the bytes read past it."""
    deadline = Deadline(timeout)
    attempt = handshake.WebSocketUpgrade(path, {**headers, **COMMON_HEADERS})
    reader = handshake.HeadReader()
    connection = dialler.dial(deadline)
    try:
        deadline.send(connection, attempt.request)
        while not (head := reader.feed(deadline.receive(connection, handshake.MAX_HEAD_BYTES))):
            pass
        if head.status != handshake.SWITCHING_PROTOCOLS:
            with _read_response(connection, "GET", reader.received) as response:
                raise StatusError(response)
        attempt.check(head)
    except BaseException:
        connection.close()
        raise
    return connection, head, reader.rest


class _SocketReader(io.RawIOBase):
    """Reads `start`, and then from the socket."""

    def __init__(self, connection: socket.socket, start: bytes) -> None:
        self._connection = connection
        self._start = io.BytesIO(start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._start.readinto(buffer) or self._connection.recv_into(buffer)


@contextmanager
def _read_response(
    connection: socket.socket, method: str, start: bytes = b""
) -> Iterator["HTTPResponse"]:
    from http.client import HTTPException, HTTPResponse, IncompleteRead

    reader = io.BufferedReader(_SocketReader(connection, start))
    source: Any = SimpleNamespace(makefile=lambda mode: reader)
    try:
        with HTTPResponse(source, method=method) as response:
            response.begin()
            yield response
    except ConnectionError:
        raise
    except IncompleteRead:
        raise BadResponse("its answer was cut short") from None
    except HTTPException:
        raise BadResponse("its answer is not HTTP") from None
