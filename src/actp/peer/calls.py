"""The SDK's HTTP: connections that are kept open, and can be used from any thread."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from urllib.parse import urlencode

from actp.client.target import Target
from actp.errors import ActpError
from actp.net.tcp import Deadline, is_reusable
from actp.net.tls import WrongPin
from actp.peer.models import Json, RelayError


class Calls:
    """A pool of connections to one node. Raises ActpError for a URL that cannot be used."""

    def __init__(self, url: str, timeout: float, token: str) -> None:
        try:
            target = Target(url, url, token)
        except ActpError:
            raise ActpError(f"{url!r} is not a node's URL, like http://localhost:7901") from None
        if token and not (target.tls or target.is_local):
            raise ActpError(f"{url} would carry the token in clear text; use the node's https URL")
        self._target = target
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json", "Accept": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        self._idle: list[HTTPConnection] = []
        self._open: set[socket.socket] = set()
        self._refuses_calls = False

    def close(self, *, final: bool) -> None:
        """Closes every connection, which also ends the calls of other threads."""
        self._refuses_calls |= final
        for sock in list(self._open):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        while self._idle:
            self._discard(self._idle.pop())

    def _discard(self, connection: HTTPConnection) -> None:
        self._open.discard(connection.sock)
        connection.close()

    def _connection(self) -> HTTPConnection:
        with suppress(IndexError):
            while True:
                connection = self._idle.pop()
                if is_reusable(connection.sock):
                    return connection
                self._discard(connection)  # the node has closed it
        target = self._target
        connection = HTTPConnection(target.host, target.port, self._timeout)
        try:
            connection.sock = target.dialler().dial(Deadline(self._timeout))
        except WrongPin:
            raise
        except ActpError as error:
            raise RelayError(0, "ERR_UNREACHABLE", str(error)) from None
        self._open.add(connection.sock)
        if self._refuses_calls:  # checked last, so that `close` either sees it or came before
            self._discard(connection)
            raise RelayError(0, "ERR_UNREACHABLE", "this client has been closed")
        return connection

    @contextmanager
    def open(
        self, method: str, path: str, body: Json | None, query: Json, wait: float
    ) -> Iterator[tuple[HTTPResponse, socket.socket]]:
        """Sends a request. `wait` is added to the timeout, for a long poll. Raises RelayError."""
        target = self._target
        connection = None
        given = urlencode({name: item for name, item in query.items() if item is not None})
        fields = body and {name: item for name, item in body.items() if item is not None}
        data = None if body is None else json.dumps(fields).encode()
        try:
            connection = self._connection()
            sock = connection.sock
            sock.settimeout(self._timeout + wait)
            with suppress(BrokenPipeError, ConnectionResetError):  # a refusal may be there to read
                connection.request(method, f"{target.prefix}{path}?{given}", data, self._headers)
            with connection.getresponse() as response:
                if response.status >= 300:
                    refusal = json.loads(response.read())
                    raise RelayError(response.status, refusal["error_code"], refusal["error"])
                yield response, sock
                if response.isclosed() and connection.sock:
                    self._idle.append(connection)
                    connection = None
        except (OSError, HTTPException, ValueError, KeyError) as error:
            why = getattr(error, "strerror", None) or repr(error)
            message = f"no node answers at {target.shown} ({why}). Check that `actp peer` runs."
            raise RelayError(0, "ERR_UNREACHABLE", message) from None
        finally:
            if connection:
                self._discard(connection)

    def get(self, path: str, *, extra_timeout: float = 0, **query: object) -> Json:
        return self.call("GET", path, None, query, extra_timeout)

    def post(self, path: str, *, extra_timeout: float = 0, **body: object) -> Json:
        return self.call("POST", path, body, {}, extra_timeout)

    def call(self, method: str, path: str, body: Json | None, query: Json, wait: float = 0) -> Json:
        with self.open(method, path, body, query, wait) as (response, _):
            return dict(json.loads(response.read()))
