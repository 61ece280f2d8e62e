"""The command that an agent gets in place of a forwarded MCP server: I/O around `ShimState`.

It ends only when the agent closes its stdin, since Codex never starts a dead server again.
"""

import math
import os
import select
import socket
import sys
import time
from contextlib import suppress

from actp.agents.mcp_shim_state import ShimState
from actp.wire import lines
from actp.wire.jsontext import encode
from actp.wire.lines import READ_BYTES, LineSplitter
from actp.wire.mcp_tunnel import control

assert sys.platform != "win32"  # a server there gives its agents no shim

REDIAL_SECONDS = 0.25
SERVER_SECONDS = 2.0  # for the server to accept a connection, or to take the remembered answers
STDIN = 0


class _Connection:
    def __init__(self, opened: socket.socket, hello: bytes) -> None:
        opened.setblocking(False)
        self.socket = opened
        self.splitter = LineSplitter()
        self.unsent = bytearray(hello + b"\n")


class Shim:
    def __init__(self, socket_name: str, name: str, id: str) -> None:
        self._socket_name = socket_name
        self._remember = control("remember", name=name, id=id)
        self._state = ShimState(name, id, time.monotonic())
        self._stdin = LineSplitter()
        self._connection: _Connection | None = None
        self._next_dial = 0.0

    def run(self) -> None:
        while True:
            self._dial_if_due()
            readable = self._wait()
            if STDIN in readable:
                if not (chunk := os.read(STDIN, READ_BYTES)):
                    return
                for line in lines.split(self._stdin.feed(chunk)):
                    self._state.agent_sent(line, time.monotonic())
            if self._connection:
                self._exchange(self._connection)
            self._state.tick(time.monotonic())
            self._write_to_agent()
            if self._state.answers_changed:
                self._save_answers()

    def _wait(self) -> list[int]:
        due = self._state.deadline
        reading = [STDIN]
        writing = []
        if connection := self._connection:
            reading.append(connection.socket.fileno())
            if connection.unsent or self._state.to_server:
                writing.append(connection.socket.fileno())
        elif self._state.wants_connection:
            due = min(due, self._next_dial)
        timeout = None if due == math.inf else max(0.0, due - time.monotonic())
        return select.select(reading, writing, [], timeout)[0]

    def _dial(self) -> socket.socket:
        """Raises OSError."""
        opened = socket.socket(socket.AF_UNIX)
        try:
            opened.settimeout(SERVER_SECONDS)
            opened.connect(self._socket_name)
        except OSError:
            opened.close()
            raise
        return opened

    def _dial_if_due(self) -> None:
        now = time.monotonic()
        if self._state.wants_connection and not self._connection and now >= self._next_dial:
            self._next_dial = now + REDIAL_SECONDS
            with suppress(OSError):  # the server is restarting
                self._connection = _Connection(self._dial(), self._state.hello())

    def _exchange(self, connection: _Connection) -> None:
        state = self._state
        connection.unsent += lines.join(state.to_server)
        state.to_server.clear()
        with suppress(OSError):  # if the connection is lost, reading shows that
            del connection.unsent[: connection.socket.send(connection.unsent)]
        try:
            chunk = connection.socket.recv(READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        for line in lines.split(connection.splitter.feed(chunk)):
            state.server_sent(line, time.monotonic())
        if not chunk or state.must_hang_up:
            connection.socket.close()
            self._connection = None
            state.disconnected(time.monotonic())

    def _write_to_agent(self) -> None:
        sys.stdout.buffer.write(lines.join(self._state.to_agent))
        sys.stdout.buffer.flush()
        self._state.to_agent.clear()

    def _save_answers(self) -> None:
        """For a shim that starts while the client is away."""
        self._state.answers_changed = False
        with suppress(OSError), self._dial() as opened:
            opened.sendall(lines.join([self._remember, encode(self._state.answers)]))


def main(socket_path: str, name: str, id: str) -> None:
    folder, socket_name = os.path.split(socket_path)
    os.chdir(folder)  # the whole path may be too long for a socket's address
    os.set_blocking(sys.stdout.fileno(), True)
    with suppress(BrokenPipeError, KeyboardInterrupt):
        Shim(socket_name, name, id).run()
