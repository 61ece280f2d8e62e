"""An MCP server at a URL: MCP's Streamable HTTP transport, and the older one with SSE."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from urllib.parse import urljoin, urlsplit

from actp.client.forwarding.mcp.definition import Definition, Listener
from actp.client.forwarding.mcp.events import read_events
from actp.errors import ActpError
from actp.net.dialler import TcpDialler
from actp.net.endpoint import endpoint_of
from actp.net.tcp import Deadline
from actp.wire import mcp, rpc
from actp.wire.jsontext import text
from actp.wire.lines import MAX_MESSAGE_BYTES
from actp.wire.rpc import Message, RpcError

PROMPT_SECONDS = 15.0  # for a connection, and for whatever is not a request of the agent's
CLOSE_SECONDS = 1.0
RELISTEN_SECONDS = 1.0
MAX_OPEN_REQUESTS = 64
_REDIRECTS = (HTTPStatus.TEMPORARY_REDIRECT, HTTPStatus.PERMANENT_REDIRECT)
_FAILURES = (ActpError, OSError, HTTPException, ValueError)


class _Status(ActpError):
    def __init__(self, status: int) -> None:
        super().__init__(f"answered with HTTP status {status}")
        self.status = status


class _Unreachable(ActpError):
    """Nothing was sent."""


class _Client:
    def __init__(self, definition: Definition, listener: Listener) -> None:
        try:
            self._endpoint = endpoint_of(definition.url)
        except ValueError as error:
            raise ActpError(f"cannot use its URL: {error}") from None
        self._definition = definition
        self._listener = listener
        self._sockets: set[socket.socket] = set()
        self._closed = threading.Event()

    def send(self, line: bytes) -> None:
        message = rpc.parse(line)
        assert message
        if message.method == mcp.DISCOVER and message.id is not None:
            # That revision repeats parts of each request in headers. The agent falls back.
            unknown = RpcError(rpc.METHOD_NOT_FOUND, "method not found")
            self._listener.on_line(rpc.error(message.id, unknown))
        else:
            self._send(message)

    def _send(self, message: Message) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self._closed.set()
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _request(
        self, method: str, url: str, body: bytes, headers: dict[str, str], timeout: float | None
    ) -> Iterator[HTTPResponse]:
        """Follows one redirect, such as to the path with a slash. Raises any of _FAILURES."""
        with self._exchange(method, url, body, headers, timeout) as response:
            if response.status not in _REDIRECTS:
                yield response
                return
            url = urljoin(url, response.getheader("Location", ""))
        with self._exchange(method, url, body, headers, timeout) as response:
            if response.status in _REDIRECTS:
                raise _Status(response.status)
            yield response

    @contextmanager
    def _exchange(
        self, method: str, url: str, body: bytes, headers: dict[str, str], timeout: float | None
    ) -> Iterator[HTTPResponse]:
        """Always goes to the definition's own host, so that its headers go nowhere else."""
        parts = urlsplit(url)
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        headers = {"Host": self._endpoint.host_header, **self._definition.headers, **headers}
        headers["Accept"] = "application/json, text/event-stream"
        headers["Content-Type"] = "application/json"
        try:
            opened = TcpDialler(self._endpoint).dial(Deadline(timeout or PROMPT_SECONDS))
        except (ActpError, OSError) as error:
            raise _Unreachable(str(error)) from None
        self._sockets.add(opened)
        connection = HTTPConnection(self._endpoint.host)
        connection.sock = opened
        try:
            opened.settimeout(timeout)
            connection.request(method, path, body or None, headers)
            with connection.getresponse() as response:
                is_success = response.status < HTTPStatus.MULTIPLE_CHOICES
                if not (is_success or response.status in _REDIRECTS):
                    raise _Status(response.status)
                yield response
        finally:
            self._sockets.discard(opened)
            connection.close()

    def _fail(self, message: Message, error: Exception) -> None:
        """An error's own text may hold a URL or a header, so the agent gets only its kind."""
        if isinstance(error, _Unreachable):
            problem = "takes no connections. This request was not run"
        elif isinstance(error, _Status):
            problem = str(error)
        else:
            problem = "gave no answer. This request may have been carried out"
        if mcp.is_request(message):
            self._listener.on_line(mcp.unserved(message, self._definition.name, problem))


class StreamableClient(_Client):
    def __init__(self, definition: Definition, listener: Listener) -> None:
        super().__init__(definition, listener)
        self._session: dict[str, str] = {}  # its headers; replaced, never changed
        self._handshake: list[Message] = []
        self._renewal_lock = threading.Lock()
        self._slots = threading.Semaphore(MAX_OPEN_REQUESTS)

    def _send(self, message: Message) -> None:
        if message.method in (mcp.INITIALIZE, mcp.INITIALIZED):
            self._handshake = [*self._handshake[-1:], message]
        if not mcp.is_request(message) or message.method == mcp.INITIALIZE:
            self._deliver(message, PROMPT_SECONDS)  # before anything that follows it
        elif self._slots.acquire(blocking=False):
            threading.Thread(target=self._call, args=[message], daemon=True).start()
        else:
            problem = f"has {MAX_OPEN_REQUESTS} open requests. This one was not run"
            self._listener.on_line(mcp.unserved(message, self._definition.name, problem))

    def _call(self, request: Message) -> None:
        self._deliver(request, None)
        self._slots.release()

    def _deliver(self, message: Message, timeout: float | None) -> None:
        session = self._session
        try:
            try:
                self._post(message, timeout, self._listener.on_line)
            except _Status as refusal:
                if refusal.status != HTTPStatus.NOT_FOUND or not mcp.is_request(message):
                    raise
                self._renew(session)  # the server has forgotten us, and so has run nothing
                self._post(message, timeout, self._listener.on_line)
        except _FAILURES as error:
            self._fail(message, error)

    def _renew(self, forgotten: dict[str, str]) -> None:
        with self._renewal_lock:
            if self._session is forgotten:
                for message in self._handshake:
                    self._post(message, PROMPT_SECONDS, lambda line: None)

    def _post(
        self, message: Message, timeout: float | None, on_line: Callable[[bytes], None]
    ) -> None:
        opens = message.method == mcp.INITIALIZE
        headers = {} if opens else self._session
        with self._request("POST", self._definition.url, message.line, headers, timeout) as answer:
            if message.method == mcp.INITIALIZED:
                threading.Thread(target=self._listen, args=[headers], daemon=True).start()
            if not mcp.is_request(message):
                return
            for reply in filter(None, map(rpc.parse, _messages(answer))):
                if opens and not reply.method:
                    self._session = _session_headers(answer, reply)
                on_line(reply.line)
                if not reply.method:
                    return
        raise OSError("the response has no answer")

    def _listen(self, session: dict[str, str]) -> None:
        """For the server's own messages. A server need not offer this."""
        with suppress(*_FAILURES):
            while self._session is session:
                with self._request("GET", self._definition.url, b"", session, None) as response:
                    if not _has_events(response):
                        return
                    for line in _messages(response):
                        self._listener.on_line(line)
                if self._closed.wait(RELISTEN_SECONDS):
                    return

    def close(self) -> None:
        super().close()
        if "Mcp-Session-Id" in self._session:
            url = self._definition.url
            ending = self._request("DELETE", url, b"", self._session, CLOSE_SECONDS)
            with suppress(*_FAILURES), ending:
                pass


class SseClient(_Client):
    """Its session lasts as long as one stream of events, which names the URL to post to."""

    def __init__(self, definition: Definition, listener: Listener) -> None:
        super().__init__(definition, listener)
        self._post_url = ""
        self._settled = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        url = self._definition.url
        details = ""
        try:
            with self._request("GET", url, b"", {}, None) as response:
                for kind, data in read_events(response):
                    if kind == b"endpoint":
                        self._post_url = urljoin(url, data.decode())
                        self._settled.set()
                    elif kind == b"message":
                        self._listener.on_line(data)
        except _FAILURES as error:
            details = str(error)
        self._settled.set()
        self._listener.on_end("is not connected", details)

    def _send(self, message: Message) -> None:
        self._settled.wait(PROMPT_SECONDS)
        try:
            if not self._post_url:
                raise _Unreachable("it named no endpoint")
            with self._request("POST", self._post_url, message.line, {}, PROMPT_SECONDS):
                pass
        except _FAILURES as error:
            self._fail(message, error)


def _has_events(response: HTTPResponse) -> bool:
    return response.headers.get_content_type() == "text/event-stream"


def _messages(response: HTTPResponse) -> Iterator[bytes]:
    if _has_events(response):
        yield from (data for kind, data in read_events(response) if kind == b"message")
    else:
        yield response.read(MAX_MESSAGE_BYTES).replace(b"\r", b" ").replace(b"\n", b" ")


def _session_headers(response: HTTPResponse, reply: Message) -> dict[str, str]:
    headers = {
        "Mcp-Session-Id": response.getheader("Mcp-Session-Id", ""),
        "MCP-Protocol-Version": text(reply.fields, "result", "protocolVersion"),
    }
    return {name: item for name, item in headers.items() if item}
