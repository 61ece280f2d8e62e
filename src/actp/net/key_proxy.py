"""The key proxy: adds the owner's key to one sandboxed run's requests to its model.

It is a process of its own under the run's keeper, so it outlives the server. Its stdin is a
listening socket, and its environment holds its `Route`. Each connection has a thread.
"""

import hmac
import os
import re
import select
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import parse_qsl, urlencode, urlsplit

import h11
import msgspec

from actp.config.budgets import explain_spent
from actp.errors import ActpError
from actp.net import tcp, tls
from actp.net.dialler import TcpDialler
from actp.net.endpoint import Endpoint, endpoint_of
from actp.system import meter
from actp.system.key_listener import ROUTE_VARIABLE
from actp.wire.jsontext import encode
from actp.wire.key_route import Route, TokenCounter

MAX_CONNECTIONS = 64  # more wait to be accepted
READ_BYTES = 64 << 10
MAX_ERROR_BYTES = 256 << 10
DIAL_SECONDS = 30.0
STRANGER_SECONDS = 10.0  # of silence, before a connection has shown the placeholder
IDLE_SECONDS = 600.0
ACCEPT_AGAIN_SECONDS = 0.1
EXTRA_ROOT_VARIABLES = ("NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE")

_KEY_HEADERS = (b"authorization", b"x-api-key", b"x-goog-api-key")
_HOP_HEADERS = {b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"expect"}
_NOT_SENT_ON = {
    *_KEY_HEADERS,
    *_HOP_HEADERS,
    *(b"host", b"accept-encoding", b"proxy-authorization", b"proxy-connection"),
    *(b"x-http-method-override", b"x-http-method", b"x-method-override"),
}
_NOT_SENT_BACK = {*_HOP_HEADERS, b"content-length", b"transfer-encoding", b"set-cookie"}

Headers = list[tuple[bytes, bytes]]


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"actp: {message}")
        self.status = status


class AgentHungUp(ConnectionError):
    pass


class Peer:
    """One HTTP/1.1 connection. Methods raise OSError and h11.ProtocolError."""

    def __init__(self, connection: socket.socket, http: h11.Connection) -> None:
        self.socket = connection
        self.http = http

    def send(self, *events: h11.Event) -> None:
        self.socket.sendall(b"".join(self.http.send(event) or b"" for event in events))

    def receive(self, for_peer: "Peer | None" = None) -> object:
        """The next event. Gives up if `for_peer` hangs up, so that a cancel reaches the model."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            data = self._read_for(for_peer) if for_peer else self.socket.recv(READ_BYTES)
            self.http.receive_data(data)
        return event

    def _read_for(self, other: "Peer") -> bytes:
        # A readable TLS socket may hold only a session ticket, so the read itself must not wait.
        timeout = self.socket.gettimeout()
        self.socket.setblocking(False)
        try:
            while True:
                with suppress(BlockingIOError, ssl.SSLWantReadError):
                    return self.socket.recv(READ_BYTES)
                readable, _, _ = select.select([self.socket, other.socket], [], [])
                if self.socket not in readable:
                    raise AgentHungUp("the agent hung up")
        finally:
            self.socket.settimeout(timeout)

    def body(self, for_peer: "Peer | None" = None) -> Iterator[bytes]:
        while isinstance(event := self.receive(for_peer), h11.Data):
            yield bytes(event.data)

    def start_again(self) -> bool:
        """Whether the connection can take another request."""
        if self.http.our_state is not h11.DONE or self.http.their_state is not h11.DONE:
            return False
        self.http.start_next_cycle()
        return True


class Relay:
    """Serves one of the agent's connections, with one of its own to the provider."""

    def __init__(self, route: Route, connection: socket.socket) -> None:
        self._route = route
        self._agent = Peer(connection, h11.Connection(h11.SERVER))
        self._provider: Peer | None = None

    def serve(self) -> None:
        agent = self._agent
        with agent.socket, suppress(OSError, h11.ProtocolError):
            agent.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            agent.socket.settimeout(STRANGER_SECONDS)
            while isinstance(request := agent.receive(), h11.Request):
                try:
                    self._forward(request)
                except Refusal as refusal:
                    self._refuse(request, refusal)
                    break
                if not agent.start_again():
                    break
        if self._provider:
            self._provider.socket.close()

    def _forward(self, request: h11.Request) -> None:
        """Raises Refusal if nothing has been answered yet."""
        paid = self._admit(request)
        try:
            endpoint = endpoint_of(self._route.base_url)
        except ValueError:
            raise Refusal(400, "the model's base URL has no usable host and port.") from None
        try:
            provider = self._connect(endpoint)
            request_bytes = self._send_request(provider, endpoint, request)
            response = self._await_response(provider)
        except AgentHungUp:
            if paid:  # the model has the request, and will never state what it cost
                self._charge(TokenCounter(events=False).finish(request_bytes))
            raise
        except (OSError, ActpError, h11.ProtocolError) as error:
            reason = self._without_secrets(tcp.describe(error).encode()).decode(errors="replace")
            where = endpoint.address
            raise Refusal(502, f"no answer from the model at {where}: {reason}") from None
        headers = [
            (name, self._without_secrets(value))
            for name, value in response.headers
            if name not in _NOT_SENT_BACK
        ]
        self._agent.send(h11.Response(status_code=response.status_code, headers=headers))
        body = provider.body(self._agent)
        if response.status_code >= 300:
            self._agent.send(h11.Data(self._without_secrets(_start_of(body))))
        elif paid:
            events = b"event-stream" in dict(headers).get(b"content-type", b"")
            self._send_counted(body, TokenCounter(events=events), request_bytes)
        else:
            for data in body:
                self._agent.send(h11.Data(data))
        self._agent.send(h11.EndOfMessage())

    def _admit(self, request: h11.Request) -> bool:
        """Whether the request costs tokens. Raises Refusal."""
        route = self._route
        shown = [value for name, value in request.headers if name in _KEY_HEADERS]
        placeholder = route.placeholder.encode()
        if not any(hmac.compare_digest(key.split(b" ")[-1], placeholder) for key in shown):
            raise Refusal(401, "this proxy serves only the agent that it was started for.")
        self._agent.socket.settimeout(IDLE_SECONDS)
        if b"upgrade" in dict(request.headers):  # only this answer makes Codex use plain HTTP
            raise Refusal(426, "this proxy carries no WebSockets.")
        asked = (request.method + b" " + request.target.partition(b"?")[0]).decode("latin-1")
        if re.fullmatch(route.free_requests, asked):
            return False
        if not re.fullmatch(route.paid_requests, asked):
            raise Refusal(403, f"the owner's key serves only the model, and not {asked[:200]}.")
        with suppress(OSError), meter.opened(route.meter) as reading:
            if reading.budget and reading.spent >= reading.budget:
                # Not 429, which agents retry in silence for minutes.
                raise Refusal(400, explain_spent(reading.budget, reading.spent))
        return True

    def _connect(self, endpoint: Endpoint) -> Peer:
        if provider := self._provider:
            hung_up = select.select([provider.socket], [], [], 0)[0]
            if not hung_up and provider.start_again():
                return provider
            provider.socket.close()
        self._provider = None
        self._provider = Peer(_dial(endpoint), h11.Connection(h11.CLIENT))
        return self._provider

    def _send_request(self, provider: Peer, endpoint: Endpoint, request: h11.Request) -> int:
        """Gives the size of its body."""
        target = self._target(request.target.decode("latin-1"))
        headers = self._headers(endpoint, request.headers)
        provider.send(h11.Request(method=request.method, target=target, headers=headers))
        if self._agent.http.they_are_waiting_for_100_continue:
            self._agent.send(h11.InformationalResponse(status_code=100, headers=[]))
        size = 0
        for data in self._agent.body():
            size += len(data)
            with suppress(OSError):  # the provider may have answered already, as with 413
                provider.send(h11.Data(data))
        with suppress(OSError):
            provider.send(h11.EndOfMessage())
        return size

    def _await_response(self, provider: Peer) -> h11.Response:
        while not isinstance(event := provider.receive(self._agent), h11.Response):
            if not isinstance(event, h11.InformationalResponse):
                raise ConnectionError("it hung up")
        return event

    def _target(self, asked: str) -> str:
        path, _, query = asked.partition("?")
        base = urlsplit(self._route.base_url)
        fields = dict(parse_qsl(query)) | dict(parse_qsl(base.query)) | self._route.query
        return base.path.rstrip("/") + path + (f"?{urlencode(fields)}" if fields else "")

    def _headers(self, endpoint: Endpoint, asked: Sequence[tuple[bytes, bytes]]) -> Headers:
        ours = {"host": endpoint.host_header, "accept-encoding": "identity"}
        added = {
            name.lower().encode(): value.strip().encode()
            for name, value in (ours | self._route.headers).items()
        }
        dropped = {*_NOT_SENT_ON, *added}
        if any(name == b"transfer-encoding" for name, _ in asked):
            dropped.add(b"content-length")  # the provider must not read a second request in a body
        return [*added.items(), *((name, value) for name, value in asked if name not in dropped)]

    def _send_counted(
        self, body: Iterator[bytes], counter: TokenCounter, request_bytes: int
    ) -> None:
        """Charges before it sends, so that the agent's next request meets the new count."""
        charged = 0
        try:
            for data in body:
                counter.feed(data)
                self._charge(counter.tokens - charged)
                charged = counter.tokens
                self._agent.send(h11.Data(data))
        finally:
            self._charge(counter.finish(request_bytes) - charged)

    def _charge(self, tokens: int) -> None:
        if tokens > 0:
            with suppress(OSError), meter.opened(self._route.meter) as reading:
                reading.spent += tokens

    def _without_secrets(self, data: bytes) -> bytes:
        for secret in self._route.secrets:
            data = data.replace(secret.encode(), b"[withheld]")
        return data

    def _refuse(self, request: h11.Request, refusal: Refusal) -> None:
        """The body has a shape that each provider's client can read."""
        agent = self._agent
        kind = "api_error" if refusal.status >= 500 else "invalid_request_error"
        error = {"type": kind, "code": refusal.status, "message": str(refusal)}
        body = encode({"type": "error", "error": error})
        headers = [
            ("content-type", "application/json"),
            ("content-length", str(len(body))),
            ("connection", "close"),
        ]
        waits = agent.http.they_are_waiting_for_100_continue
        agent.send(h11.Response(status_code=refusal.status, headers=headers))
        if request.method != b"HEAD":
            agent.send(h11.Data(body))
        if agent.http.their_state is h11.SEND_BODY and not waits:
            for _ in agent.body():  # closing with unread data would reset the connection
                pass


def _start_of(body: Iterator[bytes]) -> bytes:
    whole = b""
    for data in body:
        whole += data
        if len(whole) > MAX_ERROR_BYTES:
            break
    return whole


def _dial(endpoint: Endpoint) -> socket.socket:
    """Through the owner's outgoing proxy, trusting the roots that the agent would."""
    connection = TcpDialler(endpoint).dial_without_tls(tcp.Deadline(DIAL_SECONDS))
    try:
        if endpoint.tls:
            context = tls.client_context(pinned=False)
            for path in filter(None, map(os.environ.get, EXTRA_ROOT_VARIABLES)):
                with suppress(OSError):
                    context.load_verify_locations(path)
            connection.settimeout(DIAL_SECONDS)
            with tls.explained_failures(endpoint):
                connection = context.wrap_socket(connection, server_hostname=endpoint.server_name)
        connection.settimeout(IDLE_SECONDS)
    except BaseException:
        connection.close()
        raise
    return connection


def main() -> None:
    route = msgspec.json.decode(os.environ.pop(ROUTE_VARIABLE), type=Route)
    os.environ.update(route.environment)
    listener = socket.socket(fileno=0)
    slots = threading.Semaphore(MAX_CONNECTIONS)

    def serve(connection: socket.socket) -> None:
        try:
            Relay(route, connection).serve()
        finally:
            slots.release()

    while slots.acquire():
        try:
            connection, _ = listener.accept()
            threading.Thread(target=serve, args=[connection], daemon=True).start()
        except (OSError, RuntimeError):  # out of descriptors or threads
            slots.release()
            time.sleep(ACCEPT_AGAIN_SECONDS)
