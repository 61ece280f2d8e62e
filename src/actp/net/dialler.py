"""The dialler: a byte stream to a server, through the user's proxy and TLS."""

import socket
from typing import Protocol

from actp.net import tcp
from actp.net.endpoint import Endpoint
from actp.net.tcp import Deadline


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
