"""Whether the client of a TCP connection within this machine runs under this process's account."""

import ipaddress
import os
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

# Linux's sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ALL_STATES = 0xFFFFFFFF
_NO_COOKIE = 0xFFFFFFFF
_TCP_LISTEN = 10
_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence, port id
_REPLY = struct.Struct("=xB62xII")  # of inet_diag_msg: state, uid, inode
_MAX_REPLY_BYTES = 8192
_ALL_UIDS_MAPPED = ["0", "0", "4294967295"]


class Endpoint(NamedTuple):
    host: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int


def endpoint(address: tuple[Any, ...]) -> Endpoint:
    """Converts a socket address. An IPv4 address that is mapped into IPv6 becomes plain IPv4."""
    host = ipaddress.ip_address(address[0].partition("%")[0])
    if isinstance(host, ipaddress.IPv6Address) and host.ipv4_mapped:
        host = host.ipv4_mapped
    return Endpoint(host, address[1])


def is_own_account(client: Endpoint, server: Endpoint) -> bool:
    """False for another account, and whenever the account cannot be told. May block."""
    with suppress(OSError):
        if (uid := _socket_uid(client, server)) is not None:
            return _is_own_uid(uid)
    try:
        return _own_process_has_socket(client, server)
    except (OSError, psutil.Error):
        return False


def _socket_uid(client: Endpoint, server: Endpoint) -> int | None:
    """Asks Linux who made the client's socket. None if it does not say, or on another system."""
    if sys.platform != "linux":
        return None
    family = socket.AF_INET if client.host.version == 4 else socket.AF_INET6
    request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ALL_STATES)
    request += struct.pack("!HH", client.port, server.port)
    request += struct.pack("16s16s", client.host.packed, server.host.packed)
    request += struct.pack("=III", 0, _NO_COOKIE, _NO_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.connect((0, 0))
        kernel.send(header + request)
        reply = kernel.recv(_MAX_REPLY_BYTES, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # A closed socket has no inode, and can be reported as root's whoever made it. If the
    # connection is gone altogether, the kernel may describe a listener on the same port.
    if inode == 0 or state == _TCP_LISTEN:
        return None
    return int(uid)


def _is_own_uid(uid: int) -> bool:
    if sys.platform != "linux" or uid != os.geteuid():
        return False
    # In a user namespace, all the accounts that it does not map appear as the overflow uid.
    with suppress(FileNotFoundError):
        if uid == int(Path("/proc/sys/kernel/overflowuid").read_bytes()):
            return Path("/proc/self/uid_map").read_text("ascii").split() == _ALL_UIDS_MAPPED
    return True


def _own_process_has_socket(client: Endpoint, server: Endpoint) -> bool:
    if sys.platform == "win32":
        for connection in psutil.net_connections("tcp"):
            if connection.pid and _connects(connection, client, server):
                return psutil.Process(connection.pid).username() == psutil.Process().username()
        return False
    # On macOS only root may list all sockets, but any account may list those of its own processes.
    for pid in reversed(psutil.pids()):  # a caller is usually among the newest
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            uids = process.uids()
            if not uids.real == uids.effective == os.geteuid():
                continue
            if any(_connects(found, client, server) for found in process.net_connections("tcp")):
                return True
    return False


def _connects(connection: Any, client: Endpoint, server: Endpoint) -> bool:
    if not (connection.laddr and connection.raddr):
        return False
    return endpoint(connection.laddr) == client and endpoint(connection.raddr) == server
