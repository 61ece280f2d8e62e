"""A TCP connection to the first of a host's addresses that answers (Happy Eyeballs, RFC 8305)."""

import os
import selectors
import socket
import threading
import time
from itertools import zip_longest
from typing import Any

from actp.net.endpoint import is_localhost_name

HEAD_START_SECONDS = 0.2  # for one address, before the next is tried beside it

Address = tuple[socket.AddressFamily, tuple[Any, ...]]  # the second is as `connect` takes it


class Deadline:
    """One time limit for all the steps of a dial."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.restart()

    def restart(self) -> None:
        """After a wait that has a limit of its own, or that was for a person."""
        self._at = time.monotonic() + self._seconds

    def remaining(self) -> float:
        """Seconds left. Raises TimeoutError if there are none."""
        seconds = self._at - time.monotonic()
        if seconds <= 0:
            raise TimeoutError("timed out")
        return seconds

    def send(self, connection: socket.socket, data: bytes) -> None:
        connection.settimeout(self.remaining())
        connection.sendall(data)

    def receive(self, connection: socket.socket, most: int) -> bytes:
        """At least one byte. Raises OSError."""
        connection.settimeout(self.remaining())
        data = connection.recv(most)
        if not data:
            raise ConnectionError("it hung up")
        return data


def connect(host: str, port: int, deadline: Deadline) -> socket.socket:
    """Raises OSError."""
    connection = connect_to_first(resolve(host, port, deadline), deadline)
    connection.setblocking(True)
    return connection


def resolve(host: str, port: int, deadline: Deadline) -> list[Address]:
    """The host's addresses in the system's order, but with IPv6 and IPv4 taking turns."""
    if is_localhost_name(host):
        return [(socket.AF_INET, ("127.0.0.1", port)), (socket.AF_INET6, ("::1", port))]
    try:
        addresses = _look_up(host, port, socket.AI_NUMERICHOST)
    except socket.gaierror:
        addresses = _look_up_in_thread(host, port, deadline)
    preferred = [each for each in addresses if each[0] == addresses[0][0]]
    others = [each for each in addresses if each[0] != addresses[0][0]]
    return [each for pair in zip_longest(preferred, others) for each in pair if each]


def _look_up(host: str, port: int, flags: int = 0) -> list[Address]:
    # As bytes, the name needs no IDNA codec, which is slow to import.
    found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM, flags=flags)
    return [(family, address) for family, _, _, _, address in found]


def _look_up_in_thread(host: str, port: int, deadline: Deadline) -> list[Address]:
    """The system's resolver takes no timeout, so a slow one is left behind."""
    addresses: list[Address] = []
    errors: list[OSError] = []

    def look_up() -> None:
        try:
            addresses.extend(_look_up(host, port))
        except OSError as error:
            errors.append(error)

    thread = threading.Thread(target=look_up, daemon=True, name="actp-resolver")
    thread.start()
    thread.join(deadline.remaining())
    if errors:
        raise errors[0]
    if not addresses:
        raise TimeoutError("looking up its name timed out")
    return addresses


def connect_to_first(addresses: list[Address], deadline: Deadline) -> socket.socket:
    """Starts an attempt whenever one fails or has had its head start. Raises OSError."""
    untried = list(addresses)
    errors: list[OSError] = []
    attempts: list[socket.socket] = []
    try:
        while untried or attempts:
            if untried:
                try:
                    attempts.append(_start_attempt(untried.pop(0)))
                except OSError as error:
                    errors.append(error)
                    continue
            patience = deadline.remaining()
            if untried:
                patience = min(patience, HEAD_START_SECONDS)
            for attempt in _wait_for_any(attempts, patience):
                attempts.remove(attempt)
                code = attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if code == 0:
                    return attempt
                attempt.close()
                errors.append(OSError(code, os.strerror(code)))
    finally:
        for attempt in attempts:
            attempt.close()
    # A refusal says more than the lack of a route, which is usual for one of the two families.
    raise next((each for each in errors if isinstance(each, ConnectionError)), errors[0])


def _start_attempt(address: Address) -> socket.socket:
    family, destination = address
    attempt = socket.socket(family, socket.SOCK_STREAM)
    try:
        attempt.setblocking(False)
        attempt.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        attempt.connect(destination)
    except BlockingIOError:
        pass
    except BaseException:
        attempt.close()
        raise
    return attempt


def _wait_for_any(attempts: list[socket.socket], seconds: float) -> list[socket.socket]:
    """The attempts that have succeeded or failed."""
    with selectors.DefaultSelector() as selector:
        for attempt in attempts:
            selector.register(attempt, selectors.EVENT_WRITE, attempt)
        return [key.data for key, _ in selector.select(seconds)]


def describe(error: BaseException) -> str:
    """A few words for a person on why a connection failed."""
    if isinstance(error, socket.gaierror):
        return "no such host"
    return str(getattr(error, "strerror", None) or error)[:200] or "it hung up"


def would_block(error: OSError) -> bool:
    # By name, since importing ssl would slow the start of a bridge that does not need it.
    return isinstance(error, BlockingIOError) or type(error).__name__.startswith("SSLWant")


def is_reusable(connection: socket.socket) -> bool:
    """False if the other end has closed it, or has sent something that nobody asked for."""
    try:
        connection.setblocking(False)  # select() fails on a descriptor over 1,023
        connection.recv(1)
    except OSError as error:
        return would_block(error)
    return False
