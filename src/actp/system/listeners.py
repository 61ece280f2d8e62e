"""The TCP ports that a run's processes listen on, and the network that they are in. All blocks."""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import psutil

from actp.system.background_work import started_after
from actp.system.processes import RUN_VARIABLE

# For each address that loopback reaches, the address to connect to.
_REACHED_AT = {"127.0.0.1": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::1": "::1", "::": "::1"}
_LISTEN_STATE = "0A"


class Listener(NamedTuple):
    host: str
    port: int
    program: str


def agent_process(keeper_pid: int, run_name: str) -> psutil.Process | None:
    """The process that the run's keeper started. For a sandbox, that is bubblewrap."""
    with suppress(psutil.Error, OSError, ValueError):
        keeper = psutil.Process(keeper_pid)
        if keeper.environ().get(RUN_VARIABLE) == run_name:  # a stored pid may be another's by now
            return min(keeper.children(), key=lambda child: (child.create_time(), child.pid))
    return None


def listeners(agent: psutil.Process, since: float) -> list[Listener]:
    """Those that loopback reaches, of the run's processes that began after `since`."""
    found: list[Listener] = []
    with suppress(psutil.Error, OSError):
        keeper = agent.parent()
        family = keeper.children(recursive=True) if keeper else []
        table: dict[str, tuple[str, int]] | None = None
        for process in family:
            with suppress(psutil.Error, OSError):
                if not started_after(process, since):
                    continue
                if sys.platform == "linux":
                    table = _listening_in_network_of(agent.pid) if table is None else table
                    addresses = [table[name] for name in _open_files(process) if name in table]
                else:
                    addresses = list(_listening_by_psutil(process))
                found += (
                    Listener(_REACHED_AT[host], port, process.name())
                    for host, port in addresses
                    if host in _REACHED_AT
                )
    return found


def _listening_by_psutil(process: psutil.Process) -> Iterator[tuple[str, int]]:
    for connection in process.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN:
            yield connection.laddr.ip, connection.laddr.port


def _open_files(process: psutil.Process) -> Iterator[str]:
    folder = f"/proc/{process.pid}/fd"
    for number in os.listdir(folder):
        with suppress(OSError):
            yield os.readlink(f"{folder}/{number}")


def _listening_in_network_of(pid: int) -> dict[str, tuple[str, int]]:
    """By each socket's name among open files. psutil would look only in our own network."""
    table = {}
    for name, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with suppress(FileNotFoundError), open(f"/proc/{pid}/net/{name}") as rows:
            for row in rows:
                _, local, _, state, _, _, _, _, _, inode, *_ = row.split()
                if state == _LISTEN_STATE:
                    table[f"socket:[{inode}]"] = _address(family, local)
    return table


def _address(family: int, written: str) -> tuple[str, int]:
    """The kernel writes an address as 32-bit words, each in the machine's byte order."""
    digits, _, port = written.partition(":")
    words = (word for (word,) in struct.iter_unpack(">I", bytes.fromhex(digits)))
    host = socket.inet_ntop(family, b"".join(struct.pack("=I", word) for word in words))
    return host.removeprefix("::ffff:"), int(port, 16)
