"""The command that each ssh:// connection runs on the host: joins stdio to the server's socket.

Every window waits for its start, so it imports next to nothing unless the server must be started.
"""

import _socket
import _thread
import os
import sys

from actp.errors import ActpError
from actp.hosts.layout import in_programs
from actp.system import sockets

COPY_BYTES = 256 << 10


def main() -> None:
    try:
        server = _socket.socket(fileno=_connect())
    except (ActpError, OSError) as error:
        sys.exit(str(error))
    server.setblocking(True)
    _thread.start_new_thread(_forward_input, (server,))
    _copy(server.fileno(), sys.stdout.fileno())
    os._exit(0)  # the other thread may still be reading


def _connect() -> int:
    try:
        return sockets.connect(in_programs("socket"))
    except OSError:
        from actp.hosts.server import start_on_demand

        return sockets.connect(start_on_demand())


def _forward_input(server: _socket.socket) -> None:
    _copy(sys.stdin.fileno(), server.fileno())
    try:  # noqa: SIM105 (contextlib is slow to import)
        server.shutdown(_socket.SHUT_WR)
    except OSError:
        pass


def _copy(source: int, sink: int) -> None:
    """Until either end closes."""
    try:
        while data := memoryview(os.read(source, COPY_BYTES)):
            while data:
                data = data[os.write(sink, data) :]
    except OSError:
        pass
