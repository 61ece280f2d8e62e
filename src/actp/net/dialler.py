"""The dialler: a byte stream to a server, through the user's proxy and TLS."""

import socket
import threading
import time
from typing import Protocol

from actp.net import tcp
from actp.net.endpoint import Endpoint
from actp.net.tcp import Deadline, is_reusable

MAX_IDLE_SECONDS = 4.0  # less than servers and proxies leave an idle connection open for


class Dialler(Protocol):
    """A way to reach one server. One that runs a program returns an end of a socket pair, and
    gives the other end to the program as its stdio."""

    def dial(self, deadline: Deadline) -> socket.socket:
        """Raises OSError if nobody answers, and ActpError for a failure that has its own advice."""


class TcpDialler:
    """Reads the proxy settings anew for each dial, since a laptop moves between networks."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def dial(self, deadline: Deadline) -> socket.socket:
        connection = self.dial_without_tls(deadline)
        if not self.endpoint.tls:
            return connection
        from actp.net import tls

        return tls.secure(connection, self.endpoint, deadline)

    def dial_without_tls(self, deadline: Deadline) -> socket.socket:
        """For an event loop, which must add the TLS itself."""
        endpoint = self.endpoint
        if not endpoint.is_local:
            from actp.net.proxies import choose_proxy

            if proxy := choose_proxy(endpoint):
                from actp.net.proxy_tunnels import open_tunnel

                return open_tunnel(proxy, endpoint, deadline)
        return tcp.connect(endpoint.host, endpoint.port, deadline)


class SocketDialler:
    """Reaches a server on this machine by its private socket."""

    def __init__(self, path: str) -> None:
        self._path = path

    def dial(self, deadline: Deadline) -> socket.socket:
        from actp.system import sockets

        connection = socket.socket(fileno=sockets.connect(self._path))
        connection.setblocking(True)
        return connection


class ReusingDialler:
    """Gives the connection that was kept or dialled ahead, if it is still open. For one thread."""

    def __init__(self, dialler: Dialler) -> None:
        self._dialler = dialler
        self._ahead: threading.Thread | None = None
        self._failure: Exception | None = None  # of the dial ahead
        self._kept: socket.socket | None = None
        self._kept_at = 0.0

    def dial_ahead(self, timeout: float) -> None:
        """Starts a dial on a thread, and returns."""

        def dial() -> None:
            try:
                self.keep(self._dialler.dial(Deadline(timeout)))
            except Exception as error:
                self._failure = error

        self._ahead = threading.Thread(target=dial, daemon=True, name="actp-dialler")
        self._ahead.start()

    def wait(self) -> None:
        """Returns once a dial ahead has succeeded or failed."""
        if self._ahead:
            self._ahead.join()
            self._ahead = None

    def keep(self, connection: socket.socket) -> None:
        """Takes back a connection whose last response has been read to its end."""
        self._kept = connection
        self._kept_at = time.monotonic()

    def dial(self, deadline: Deadline) -> socket.socket:
        self.wait()
        deadline.restart()
        if failure := self._failure:
            self._failure = None
            raise failure
        if kept := self._kept:
            self._kept = None
            if time.monotonic() - self._kept_at < MAX_IDLE_SECONDS and is_reusable(kept):
                return kept
            kept.close()
        return self._dialler.dial(deadline)
