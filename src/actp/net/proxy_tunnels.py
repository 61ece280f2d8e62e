"""Opens a tunnel through an HTTP, HTTPS or SOCKS5 proxy."""

import ipaddress
import socket
from contextlib import suppress

from actp import __version__
from actp.errors import ActpError
from actp.net import tcp
from actp.net.endpoint import Endpoint
from actp.net.proxies import Proxy
from actp.net.tcp import Deadline
from actp.wire import handshake

PROXY_AUTHENTICATION_REQUIRED = 407

# RFC 1928 and RFC 1929
SOCKS_VERSION = 5
SOCKS_LOGIN_VERSION = 1
SOCKS_NO_LOGIN = 0
SOCKS_PASSWORD_LOGIN = 2
SOCKS_CONNECT = 1
SOCKS_IPV4 = 1
SOCKS_NAME = 3
SOCKS_IPV6 = 4
SOCKS_MAX_FIELD_BYTES = 255
SOCKS_PORT_BYTES = 2
SOCKS_ADDRESS_BYTES = {SOCKS_IPV4: 4, SOCKS_IPV6: 16}
SOCKS_FAILURES = {
    2: "its rules forbid it",
    3: "the network is unreachable",
    4: "the host is unreachable",
    5: "the connection was refused",
    6: "it timed out",
    8: "it does not take this kind of address",
}


class _Declined(Exception):
    """The proxy works, and says no. The message continues "the proxy ..."."""


def open_tunnel(proxy: Proxy, destination: Endpoint, deadline: Deadline) -> socket.socket:
    """A plain socket whose other end is `destination`.

    Raises ActpError for what the proxy is to blame for, and OSError for the destination's name.
    """
    name = f"the proxy {proxy.endpoint.address}"
    advice = f"Check {proxy.source}, or add {destination.server_name} to NO_PROXY."
    host = destination.host.partition("%")[0]
    if proxy.scheme == "socks5":  # the others look the name up themselves
        host = _resolve_here(destination, deadline)
    try:
        connection = _connect(proxy.endpoint, deadline)
    except (OSError, ActpError) as error:
        reason = tcp.describe(error) if isinstance(error, OSError) else str(error).rstrip(".")
        raise ActpError(f"cannot reach {name}: {reason}. {advice}") from None
    try:
        if proxy.scheme.startswith("socks"):
            _socks_log_in(connection, proxy, deadline)
            _socks_connect(connection, host, destination.port, deadline)
        else:
            _http_connect(connection, proxy, destination, deadline)
    except (OSError, _Declined) as error:
        connection.close()
        what = str(error) if isinstance(error, _Declined) else f"failed: {tcp.describe(error)}"
        raise ActpError(f"{name} {what}. {advice}") from None
    if proxy.endpoint.tls:
        from actp.net.relay import as_plain_socket

        return as_plain_socket(connection)
    return connection


def _connect(endpoint: Endpoint, deadline: Deadline) -> socket.socket:
    connection = tcp.connect(endpoint.host, endpoint.port, deadline)
    if not endpoint.tls:
        return connection
    from actp.net import tls

    return tls.secure(connection, endpoint, deadline)


def _resolve_here(destination: Endpoint, deadline: Deadline) -> str:
    """An IPv4 address if there is one, since every proxy can reach those."""
    addresses = tcp.resolve(destination.host, destination.port, deadline)
    _, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
    return str(address[0])


def _http_connect(
    connection: socket.socket, proxy: Proxy, destination: Endpoint, deadline: Deadline
) -> None:
    headers = {"Host": destination.address, "User-Agent": f"actp/{__version__}"}
    if proxy.user or proxy.password:
        login = handshake.base64(proxy.user + b":" + proxy.password)
        headers["Proxy-Authorization"] = f"Basic {login}"
    deadline.send(connection, handshake.request_head("CONNECT", destination.address, headers))
    reader = handshake.HeadReader()
    # Nothing of the destination's can be read by mistake, since it waits for us to speak.
    while not (head := reader.feed(deadline.receive(connection, handshake.MAX_HEAD_BYTES))):
        pass
    answer = f"answered {head.status} {''.join(filter(str.isprintable, head.reason[:100]))}"
    if head.status == PROXY_AUTHENTICATION_REQUIRED:
        raise _Declined(f"{answer}: it {_login_problem(proxy)}")
    if head.status // 100 != 2:
        raise _Declined(answer)


def _login_problem(proxy: Proxy) -> str:
    if proxy.user or proxy.password:
        return "refused the user and password"
    return f"wants a login, as in {proxy.scheme}://USER:PASSWORD@{proxy.endpoint.address}"


def _socks_log_in(connection: socket.socket, proxy: Proxy, deadline: Deadline) -> None:
    methods = [SOCKS_NO_LOGIN, SOCKS_PASSWORD_LOGIN] if proxy.user else [SOCKS_NO_LOGIN]
    deadline.send(connection, bytes([SOCKS_VERSION, len(methods), *methods]))
    version, method = _receive_exactly(connection, 2, deadline)
    if version != SOCKS_VERSION:
        raise _Declined("does not speak SOCKS5")
    if method not in methods:
        raise _Declined(_login_problem(proxy))
    if method == SOCKS_PASSWORD_LOGIN:
        login = _socks_field(proxy.user) + _socks_field(proxy.password)
        deadline.send(connection, bytes([SOCKS_LOGIN_VERSION]) + login)
        _, failure = _receive_exactly(connection, 2, deadline)
        if failure:
            raise _Declined(_login_problem(proxy))


def _socks_connect(connection: socket.socket, host: str, port: int, deadline: Deadline) -> None:
    request = bytes([SOCKS_VERSION, SOCKS_CONNECT, 0]) + _socks_address(host)
    deadline.send(connection, request + port.to_bytes(SOCKS_PORT_BYTES))
    _, failure = _receive_exactly(connection, 2, deadline)
    if failure:
        raise _Declined(f"did not connect: {SOCKS_FAILURES.get(failure, f'error {failure}')}")
    # The rest of the reply is the proxy's own address, which is of no use here.
    _, kind = _receive_exactly(connection, 2, deadline)
    size = SOCKS_ADDRESS_BYTES.get(kind) or _receive_exactly(connection, 1, deadline)[0]
    _receive_exactly(connection, size + SOCKS_PORT_BYTES, deadline)


def _socks_address(host: str) -> bytes:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return bytes([SOCKS_IPV4 if address.version == 4 else SOCKS_IPV6]) + address.packed
    return bytes([SOCKS_NAME]) + _socks_field(host.encode())


def _socks_field(value: bytes) -> bytes:
    if len(value) > SOCKS_MAX_FIELD_BYTES:
        raise _Declined(f"takes no user or password of over {SOCKS_MAX_FIELD_BYTES} bytes")
    return bytes([len(value)]) + value


def _receive_exactly(connection: socket.socket, size: int, deadline: Deadline) -> bytes:
    data = b""
    while len(data) < size:
        data += deadline.receive(connection, size - len(data))
    return data
