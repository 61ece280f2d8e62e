"""Joins a process's pipes to sockets, since on Windows a socket cannot be a standard stream."""

import socket
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

READ_BYTES = 256 << 10


def feed(source: socket.socket, stdin: IO[bytes] | None) -> threading.Thread:
    """Copies in a thread, and closes the unbuffered pipe at the end."""
    assert stdin

    def copy() -> None:
        with stdin:
            while data := memoryview(source.recv(READ_BYTES)):
                while data:
                    data = data[stdin.write(data) :]

    return _start(copy)


def drain(output: IO[bytes] | None, sink: socket.socket) -> threading.Thread:
    """Copies in a thread, and passes the end of the unbuffered pipe on."""
    assert output

    def copy() -> None:
        with output:
            while data := output.read(READ_BYTES):
                sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)

    return _start(copy)


def join(process: "subprocess.Popen[bytes]", end: socket.socket) -> None:
    """Makes `end` the process's stdin and stdout, and closes it when both have ended."""
    copying = [feed(end, process.stdin), drain(process.stdout, end)]

    def close() -> None:
        with end:
            for thread in copying:
                thread.join()

    _start(close)


def _start(work: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        with suppress(OSError):  # the other end has gone
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
