"""The bridge's WebSocket: one thread reads it, and any may write."""

import socket
import threading
import time
from contextlib import suppress

from actp.net.tcp import would_block
from actp.system import polling
from actp.wire import codecs, websocket
from actp.wire.lines import READ_BYTES
from actp.wire.websocket import CLOSE, PING, PONG, Frame, Violation

WRITE_BYTES = 256 << 10


class Closed(Exception):
    """The socket is of no more use."""


class BlockingSocket:
    """Takes over `connection` after its handshake. `early` is what was read past that."""

    def __init__(self, connection: socket.socket, early: bytes) -> None:
        self.heard_at = time.monotonic()
        self.closed_normally = False  # by the server, as after `bye`
        self._connection = connection
        connection.setblocking(False)
        self._early = early
        self._reader = websocket.Reader(codecs.MAX_FRAME_BYTES)
        self._unsent = bytearray()
        self._write_size = WRITE_BYTES  # TLS wants a blocked write repeated at the same size
        self._lock = threading.Lock()  # TLS allows one call at a time
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._poll = polling.poll()
        for end in (connection, self._woken):
            self._poll.register(end.fileno(), polling.READ)
        self._woken_descriptor = self._woken.fileno()
        self._writing = False  # whether poll also waits for room to write
        self._end_reason = ""
        # Counts the bytes that TLS has decrypted already, which poll cannot see.
        self._buffered = getattr(connection, "pending", lambda: 0)

    def send(self, frames: list[Frame]) -> None:
        """Never blocks: what does not fit is left to the reading thread."""
        with self._lock:
            for frame in frames:
                self._unsent += websocket.encode([frame], masked=True)
                if len(self._unsent) >= WRITE_BYTES:  # so that the server can begin
                    self._write()
            self._write()
        if self._unsent:
            self._wake()

    def abort(self) -> None:
        """Make `receive` raise Closed."""
        self._end_reason = self._end_reason or "it was given up"
        self._wake()

    def _wake(self) -> None:
        with suppress(OSError):
            self._waker.send(b"x")

    def _write(self) -> None:
        while self._unsent:
            part = self._unsent[: self._write_size]
            try:
                del self._unsent[: self._connection.send(part)]
                self._write_size = WRITE_BYTES
            except OSError as error:
                self._write_size = len(part)
                if not would_block(error):
                    self._unsent.clear()  # reading finds the end, after the server's last words
                return

    def receive(self) -> list[Frame]:
        """Blocks for the next messages. Raises Closed or Violation."""
        while not self._end_reason:
            data = self._early or self._read()
            self._early = b""
            try:
                frames = self._reader.feed(data)
            except Violation as violation:
                self.send([websocket.close(violation.code, str(violation))])
                raise
            messages = []
            for frame in frames:
                if frame[0] < CLOSE:
                    messages.append(frame)
                else:
                    self._handle_control(*frame)
            if messages:
                return messages
        raise Closed(self._end_reason)

    def _handle_control(self, opcode: int, payload: bytes) -> None:
        if opcode == PING and len(self._unsent) < WRITE_BYTES:  # else it pings and never reads
            self.send([(PONG, payload)])
        elif opcode == CLOSE:
            self.send([websocket.close_reply(payload)])
            code, reason = websocket.parse_close(payload)
            self.closed_normally = code == websocket.NORMAL
            self._end_reason = reason or "the server closed it"

    def _read(self) -> bytes:
        connection = self._connection
        if not self._buffered():
            if self._writing != bool(self._unsent):
                self._writing = not self._writing
                wanted = polling.READ | (polling.WRITE if self._writing else 0)
                self._poll.register(connection.fileno(), wanted)
            for descriptor, _ in self._poll.poll():
                if descriptor == self._woken_descriptor:
                    self._woken.recv(READ_BYTES)
        with self._lock:
            if self._unsent:
                self._write()
            try:
                data = connection.recv(READ_BYTES)
            except OSError as error:
                if would_block(error):
                    return b""
                raise Closed(error.strerror or str(error)) from None
        if not data:
            raise Closed("the connection was cut")
        self.heard_at = time.monotonic()
        return data

    def close(self) -> None:
        with self._lock:
            for end in (self._connection, self._woken, self._waker):
                end.close()
