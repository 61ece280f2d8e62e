"""One link to a server, kept up through any number of sockets: the threads around `BridgeState`.

It uses two threads, since asyncio alone takes longer to import than the bridge may take to start.
One dials, reads and delivers; a client that stops reading blocks it, and that is the back-pressure.
The other keeps time. Callers send from their own threads.
"""

import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from urllib.parse import quote, urlencode

from actp.client import api
from actp.client.bridge_state import BridgeState, Dial, Stop, Wait, too_old
from actp.client.login_help import LoginHelp
from actp.client.paths import Paths
from actp.client.streams import BlockingStream, Service, serve_in_thread
from actp.client.target import Target
from actp.errors import ActpError
from actp.net.blocking_socket import BlockingSocket, Closed
from actp.net.dialler import Dialler
from actp.net.http_client import StatusError
from actp.wire.codecs import StreamsCodec
from actp.wire.connection import TICK_SECONDS
from actp.wire.jsontext import Json
from actp.wire.streams import Stream
from actp.wire.websocket import Violation

WAKE_SECONDS = 0.5 if sys.platform == "win32" else None  # it sees Ctrl-C only between waits
BYE_SECONDS = 3.0  # for the server to take the client's last messages

Output = tuple[bytes, list[str]]  # lines for the client, and words for a person


class Bridge:
    """`deliver` gets whole lines, one call at a time. `on_status` gets words for a person.
    `dialler` replaces the target's own. `services` are all that the server may open streams to;
    each stream is handled in a thread of its own."""

    def __init__(
        self,
        target: Target,
        agent: str,
        deliver: Callable[[bytes], None],
        *,
        name: str | None = None,
        paths: Paths | None = None,
        logins: LoginHelp | None = None,
        offer_mcp: bool = False,
        on_status: Callable[[str], None] | None = None,
        dialler: Dialler | None = None,
        services: Mapping[str, Service] = {},
    ) -> None:
        self._target = target
        self._dialler = dialler or target.dialler()
        self._path = f"/actp/v1/agents/{quote(agent, safe='')}/link"
        self._deliver = deliver
        self._on_status = on_status or (lambda words: None)
        self._state = BridgeState(
            target.name,
            name or socket.gethostname(),
            paths=paths,
            logins=logins,
            offer_mcp=offer_mcp,
            offered=target.offered,
            services=tuple(services),
            on_stream=lambda stream: serve_in_thread(services[stream.service], self._wrap(stream)),
        )
        self._socket: BlockingSocket | None = None
        self._lock = threading.RLock()  # for the two above; never held while blocked
        self._client_acted = threading.Condition(self._lock)  # cuts a back-off short
        self._delivery_lock = threading.RLock()
        self._ended = threading.Event()

    @property
    def online(self) -> bool:
        return self._state.online

    @property
    def login_advice(self) -> str:
        return self._state.login_advice

    def start(self) -> None:
        """Makes the first connection, which is not tried again. Raises ActpError."""
        first = self._state.next_action(time.monotonic())
        assert isinstance(first, Dial)
        self._dial(first)
        for work in (self._run, self._keep_time):
            threading.Thread(target=work, daemon=True, name="actp-bridge").start()

    def send(self, data: bytes) -> None:
        """Takes whole lines from the client. Does not wait for the network."""
        with self._lock:
            self._state.client_sent(data)
            if self._socket is None:
                self._client_acted.notify()
            output = self._flush()
        self._emit(output)

    def open_stream(self, service: str, params: Json | None = None) -> BlockingStream:
        """Does not wait for the server, whose refusal comes as a reset. Raises StreamReset."""
        with self._lock:
            stream = self._wrap(self._state.open_stream(service, params or {}))
            self._write_frames()
            return stream

    def close(self) -> None:
        """Tells the server that the client has quit, after all that it sent."""
        with self._lock:
            self._state.client_quit()
            self._write_frames()
            self._client_acted.notify()
        self._ended.wait(BYE_SECONDS)
        with self._lock:
            self._state.give_up("the client has quit")
            self._write_frames()
            self._client_acted.notify()
        self._ended.set()

    def wait(self) -> str | None:
        """Blocks until the bridge ends. Returns the reason, if the link was lost."""
        while not self._ended.wait(WAKE_SECONDS):
            pass
        return self._state.loss

    # Under the lock

    def _wrap(self, stream: Stream) -> BlockingStream:
        return BlockingStream(stream, self._lock, self._write_frames)

    def _write_frames(self) -> None:
        if self._socket is None:
            return
        if frames := self._state.take_frames(time.monotonic()):
            self._socket.send(frames)
        elif not self._state.online:
            self._socket.abort()

    def _flush(self) -> Output:
        """Pass the result to `_emit` after releasing the lock."""
        self._write_frames()
        return self._state.take_lines(), self._state.take_status()

    # Outside the lock

    def _emit(self, output: Output) -> None:
        data, status = output
        for words in status:
            self._on_status(words)
        if data:
            with self._delivery_lock:
                self._deliver(data)

    def _dial(self, dial: Dial) -> None:
        """Raises ActpError."""
        opened, headers = api.open_websocket(
            self._target, self._dialler, self._path, dial.headers, dial.timeout
        )
        with self._lock:
            try:
                self._state.connected(headers, time.monotonic())
            except ActpError:
                opened.close()
                raise
            self._socket = opened
            output = self._flush()
        self._emit(output)

    # The reading thread

    def _run(self) -> None:
        try:
            while current := self._socket or self._redial():
                self._read_until_lost(current)
        finally:
            with self._lock:
                self._state.give_up("the bridge failed")  # it has ended, unless we have a bug
                output = self._flush()
            self._emit(output)
            self._ended.set()

    def _read_until_lost(self, current: BlockingSocket) -> None:
        state = self._state
        try:
            while True:
                frames = current.receive()
                with self._lock:
                    state.frames_received(frames, time.monotonic())
                    output = state.take_lines(), state.take_status()
                self._emit(output)
                with self._lock:
                    state.delivered(time.monotonic())
                    self._write_frames()
        except (Closed, Violation) as error:
            with self._lock:
                state.socket_lost(
                    str(error),
                    time.monotonic(),
                    closed_normally=current.closed_normally,
                    violation=isinstance(error, Violation),
                )
                self._socket = None
                output = self._flush()
            self._emit(output)
        finally:
            current.close()

    def _redial(self) -> BlockingSocket | None:
        """Returns a new socket, or None once the link is over."""
        while self._socket is None:
            with self._lock:
                action = self._state.next_action(time.monotonic())
                if isinstance(action, Wait):
                    self._client_acted.wait(action.seconds)
                    continue
            if isinstance(action, Stop):
                break
            try:
                self._dial(action)
            except ActpError as error:
                with self._lock:
                    self._state.dial_failed(error, time.monotonic())
                    output = self._flush()
                self._emit(output)
        return self._socket

    # The clock's thread

    def _keep_time(self) -> None:
        while not self._ended.wait(TICK_SECONDS):
            with self._lock:
                if self._socket:
                    self._state.heard(self._socket.heard_at)
                self._state.tick(time.monotonic())
                self._write_frames()


class StreamsBridge(Bridge):
    """A link that carries only side streams, and starts no agent. A gateway picks the host as it
    would for `agent`."""

    def __init__(
        self,
        target: Target,
        agent: str = "",
        *,
        on_status: Callable[[str], None] | None = None,
        services: Mapping[str, Service] = {},
    ) -> None:
        super().__init__(target, agent, lambda lines: None, on_status=on_status, services=services)
        self._path = "/actp/v1/streams" + (f"?{urlencode({'agent': agent})}" if agent else "")

    def start(self) -> None:
        try:
            super().start()
        except ActpError as error:
            # To a released server the path is unknown, as if the URL were wrong.
            if isinstance(error.__context__, StatusError) and self._server_is_older():
                raise too_old(self._target.name) from None
            raise

    def _server_is_older(self) -> bool:
        try:
            versions = api.get_json(self._target, "/api/v1/info").get("wireVersions")
        except ActpError:
            return False
        return isinstance(versions, list) and StreamsCodec.name not in versions
