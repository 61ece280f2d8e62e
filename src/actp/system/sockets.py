"""A socket of the server or a keeper, named by a path in a folder that only we can enter.

It is a Unix socket. On Windows the path is a file with a loopback port and the secret to send it.
The keeper imports this: `_socket` spares it the enums of `socket`, a third of its start.
"""

from __future__ import annotations

import _socket
import os
import sys

WINDOWS_SECRET_BYTES = 32
ACCEPT_SECONDS = 1.0
SHORT_PATH_BYTES = 100


def unix_family() -> int:
    """Raises OSError on Windows, where Python has no Unix sockets."""
    if sys.platform == "win32":
        raise OSError("Windows has no Unix sockets")
    return _socket.AF_UNIX


def with_short_path(path: str, use: _UsePath) -> None:
    """Unix socket paths are limited to about 104 bytes, so a long one is used from its folder."""
    if sys.platform == "win32" or len(os.fsencode(path)) < SHORT_PATH_BYTES:
        return use(path)
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        if sys.platform == "linux":
            return use(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
        before = os.getcwd()
        os.fchdir(folder)
        try:
            return use(os.path.basename(path))
        finally:
            os.chdir(before)
    finally:
        os.close(folder)


TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    _UsePath = Callable[[str], None]


class Listener:
    """Raises OSError if `path` is taken, so that one run never has two keepers."""

    def __init__(self, path: str) -> None:
        self._secret = b""
        if sys.platform == "win32":
            self._socket = _socket.socket()
            self._socket.bind(("127.0.0.1", 0))
            self._secret = os.urandom(WINDOWS_SECRET_BYTES)
            with open(path, "xb") as file:
                port = self._socket.getsockname()[1]
                file.write(port.to_bytes(2) + self._secret)
        else:
            self._socket = _socket.socket(_socket.AF_UNIX)
            with_short_path(path, self._socket.bind)
        self._socket.listen()

    def fileno(self) -> int:
        return self._socket.fileno()

    def accept(self) -> _socket.socket | None:
        """A non-blocking connection from the server."""
        try:
            peer = _socket.socket(fileno=self._socket._accept()[0])  # type: ignore[attr-defined]
            peer.settimeout(ACCEPT_SECONDS)
            if self._secret and peer.recv(len(self._secret)) != self._secret:
                peer.close()
                return None
        except OSError:
            return None
        peer.setblocking(False)
        return peer


def connect(path: str) -> int:
    """The descriptor of a connection to `path`. Raises OSError if nobody listens there."""
    peer = _socket.socket(_socket.AF_INET if sys.platform == "win32" else unix_family())
    try:
        peer.settimeout(ACCEPT_SECONDS)
        if sys.platform == "win32":
            with open(path, "rb") as file:
                peer.connect(("127.0.0.1", int.from_bytes(file.read(2))))
                peer.sendall(file.read())
        else:
            with_short_path(path, peer.connect)
        return peer.detach()
    finally:
        peer.close()
