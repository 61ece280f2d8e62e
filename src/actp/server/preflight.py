"""Finds what would keep a server from starting, without disturbing the one that runs."""

import errno
import os
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psutil

from actp.config.schema import ServerSettings
from actp.config.writing import make_private_folder
from actp.errors import ActpError
from actp.net import listening
from actp.server import storage
from actp.server.reloading import make_rules
from actp.store.archive import VERSION

PROBE_BYTES = 64 << 10  # a start writes about this much to the state folder
_USER_VERSION = slice(60, 64)  # in the header of an SQLite file
_SQLITE_MAGIC = b"SQLite format 3\0"


class Running(NamedTuple):
    """The server that the new one would replace."""

    pid: int
    port: int | None


def check(server: ServerSettings, running: Running | None) -> None:
    """Raises ActpError."""
    make_rules(server)
    _check_state_dir(server.state_dir)
    _check_journal(Path(server.state_dir, storage.JOURNAL))
    if server.has_port:
        listening.tls_for(server)
        _check_address(*server.address, running)


def _check_state_dir(state_dir: str) -> None:
    try:
        make_private_folder(state_dir)
        with tempfile.TemporaryFile(dir=state_dir) as probe:
            probe.write(bytes(PROBE_BYTES))
    except OSError as error:
        raise ActpError(f"cannot write in {state_dir}: {error.strerror}") from None


def _check_journal(path: Path) -> None:
    """From its header, since the running server has the database locked."""
    if not os.path.exists(path):
        return
    try:
        with open(path, "r+b") as file:
            header = file.read(_USER_VERSION.stop)
    except OSError as error:
        raise ActpError(f"cannot open {path}: {error.strerror}") from None
    if header.startswith(_SQLITE_MAGIC) and int.from_bytes(header[_USER_VERSION]) > VERSION:
        raise ActpError(f"{path} was written by a newer actp. Upgrade actp.")


def _check_address(host: str, port: int, running: Running | None) -> None:
    # The running server's port cannot be bound. Port 0 still shows that the host is this machine.
    is_own_port = running is not None and port == running.port
    free_port = 0 if is_own_port else port
    try:
        found = socket.getaddrinfo(host, free_port, type=socket.SOCK_STREAM)
        with ExitStack() as sockets:
            for family, address in {(entry[0], entry[4]) for entry in found}:
                sockets.enter_context(socket.create_server(address, family=family))
                if running and is_own_port and _has_other_listener(address[0], running):
                    raise OSError(errno.EADDRINUSE, "Address already in use")
    except (OSError, UnicodeError) as error:
        raise listening.cannot_listen(host, port, error) from None


def _has_other_listener(ip: str | int, running: Running) -> bool:
    """Another program may have the running server's port, on another local address."""
    try:
        connections = psutil.net_connections("tcp6" if ":" in str(ip) else "tcp4")
    except psutil.AccessDenied:  # macOS shows them only to root
        return False
    return any(
        connection.status == psutil.CONN_LISTEN
        and connection.pid not in (running.pid, 0)  # 0 where Windows does not know
        and connection.laddr
        and connection.laddr.port == running.port
        and ip in (connection.laddr.ip, "0.0.0.0", "::")
        for connection in connections
    )
