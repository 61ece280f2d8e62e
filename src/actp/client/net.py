"""A socket to a server, through the user's proxy and TLS; requests on it; and their failures."""

import binascii
import io
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import unquote, urlsplit

from actp import __version__
from actp.client.target import Target
from actp.errors import ActpError, Refused
from actp.wire.addresses import is_loopback, join_host
from actp.wire.jsontext import text

if TYPE_CHECKING:
    from http.client import HTTPResponse

MAX_HEADER_LINES = 100
MAX_REFUSAL_BYTES = 64 << 10


def _base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


@contextmanager
def connected(target: Target, timeout: float) -> Iterator[socket.socket]:
    """Raises ActpError, also for what fails inside. The socket is closed only then."""
    connection = None
    try:
        connection = _through_proxy(target, timeout) or _dial(target.host, target.port, timeout)
        if target.tls:
            from actp.net import tls

            context = tls.client_context(pinned=bool(target.pin))
            connection = context.wrap_socket(connection, server_hostname=target.host)
            if target.pin:
                tls.check_pin(connection, target.pin, target.shown)
        yield connection
    except BaseException as error:
        if connection:
            connection.close()
        if isinstance(error, OSError | UnicodeError) or type(error).__module__ == "http.client":
            raise ActpError(_explain(target, error)) from None
        raise


def _dial(host: str, port: int, timeout: float) -> socket.socket:
    # As bytes, the name needs no IDNA codec, which is slow to import.
    connection = socket.create_connection((cast(str, host.encode()), port), timeout)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _through_proxy(target: Target, timeout: float) -> socket.socket | None:
    if is_loopback(target.host) or not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    from urllib.request import getproxies, proxy_bypass

    proxies, address = getproxies(), join_host(target.host, target.port)
    url = proxies.get("https" if target.tls else "http") or proxies.get("all")
    if not url or proxy_bypass(address):
        return None
    try:
        proxy = urlsplit(url if "://" in url else f"http://{url}")
        host, port = proxy.hostname or "", proxy.port or 80
    except ValueError:
        host = ""
    if not host or proxy.scheme != "http":
        raise ActpError("the proxy must be like http://HOST:PORT; fix HTTPS_PROXY, or set NO_PROXY")
    headers = {"Host": address}
    if proxy.username:
        login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
        headers["Proxy-Authorization"] = "Basic " + _base64(login.encode())
    advice = f"Check HTTPS_PROXY, or add {target.host} to NO_PROXY."
    try:
        connection = _dial(host, port, timeout)
    except OSError as error:
        raise ActpError(f"cannot reach the proxy {host}:{port}: {error}. {advice}") from None
    connection.sendall(_head(f"CONNECT {address}", headers))
    with response(connection.makefile("rb"), "CONNECT") as answer:
        refused = answer.status != 200
    if refused:
        connection.close()
        raise ActpError(
            f"the proxy {host}:{port} answered {answer.status} {answer.reason}. {advice}"
        )
    return connection


def _head(start: str, headers: Mapping[str, str]) -> bytes:
    fields = [f"{name}: {''.join(filter(str.isprintable, item))}" for name, item in headers.items()]
    return "\r\n".join([f"{start} HTTP/1.1", *fields, "", ""]).encode()


def send_request(
    connection: socket.socket, target: Target, method: str, path: str, headers: Mapping[str, str]
) -> io.BufferedReader:
    common = {
        "Host": join_host(target.host, target.port).removesuffix(":443" if target.tls else ":80"),
        "Authorization": f"Bearer {target.token}",
        "User-Agent": f"actp/{__version__}",
    }
    connection.sendall(_head(f"{method} {target.prefix}{path}", {**common, **headers}))
    return connection.makefile("rb")


@contextmanager
def response(reader: io.BufferedReader, method: str) -> Iterator["HTTPResponse"]:
    """Closes `reader` at its end."""
    from http.client import HTTPResponse

    source: Any = SimpleNamespace(makefile=lambda _: reader)
    with HTTPResponse(source, method=method) as answer:
        answer.begin()
        yield answer


def upgrade(
    target: Target, path: str, headers: Mapping[str, str], timeout: float
) -> tuple[socket.socket, dict[str, str], bytes]:
    """A WebSocket that does not block, the answer's headers, and the bytes that followed them.

    Raises Refused for actp's own refusals, and ActpError for anything else.
    """
    asking = {
        "Upgrade": "websocket",
        "Connection": "Upgrade",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": _base64(os.urandom(16)),
    }
    with (
        connected(target, timeout) as connection,
        send_request(connection, target, "GET", path, {**asking, **headers}) as reader,
    ):
        if not reader.peek().startswith(b"HTTP/1.1 101"):
            with response(reader, "GET") as refused:
                raise refusal(target, refused)
        answer = {}
        for _ in range(MAX_HEADER_LINES):
            if not (line := reader.readline(8192).decode("latin-1")).strip():
                break
            name, _, item = line.partition(":")
            answer[name.lower()] = item.strip()
        if line != "\r\n":
            raise ConnectionError("the answer was cut short")
        connection.setblocking(False)
        early = b""
        with suppress(OSError):
            early = reader.read1() or b""
        return connection, answer, early


def refusal(target: Target, answer: "HTTPResponse") -> ActpError:
    body = answer.read(MAX_REFUSAL_BYTES)
    code, message = text(body, "error"), text(body, "message")
    if not (code and message) or code == "not_found":
        detail = f"HTTP {answer.status} {answer.reason}"
        if moved := answer.getheader("Location"):
            return ActpError(
                f"{target.shown} redirects to {moved} ({detail}). A token never follows a "
                "redirect; use the server's own URL."
            )
        return ActpError(_nobody(target, detail))
    advice = {
        "unauthorized": "Make one with `actp token create` on that machine, and save it here with "
        "`actp remote add`.",
        "unknown_agent": f"`actp agents {target.name}` lists its agents.",
        "forbidden": f"`actp agents {target.name}` lists those that it may.",
        "upgrade_required": "A proxy in between must pass on the Upgrade and Connection headers.",
    }.get(code)
    said = f"{target.name} refused your token: {message}" if answer.status == 401 else message
    return Refused(answer.status, code, f"{said}. {advice}" if advice else said)


def _nobody(target: Target, detail: str) -> str:
    advice = "Check the URL, and that `actp serve` runs there."
    if target.host.endswith(".trycloudflare.com"):
        advice = "A quick tunnel's address changes when it restarts; copy the current one."
    return f"no actp server answers at {target.shown} ({detail}). {advice}"


def _explain(target: Target, error: BaseException) -> str:
    if reason := getattr(error, "verify_message", None):
        return (
            f"the certificate of {target.shown} is not trusted: {reason}. If the server made its "
            "own, use the whole URL that it prints, with #sha256=. For a private authority, set "
            "SSL_CERT_FILE."
        )
    if getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return f"{target.shown} does not speak TLS. Use the URL that `actp serve` prints."
    detail = str(getattr(error, "strerror", None) or error)[:200]
    return _nobody(target, "no such host" if isinstance(error, socket.gaierror) else detail)
