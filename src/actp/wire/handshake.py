"""The heads of HTTP/1.1 requests and responses, and a WebSocket client's opening handshake.

No I/O. `http.client` is too slow to import for the bridge's start.
"""

import binascii
import os
import re
from collections.abc import Mapping

try:
    from _sha1 import sha1  # type: ignore[import-not-found]  # hashlib would load OpenSSL
except ImportError:
    from hashlib import sha1

MAX_HEAD_BYTES = 64 << 10
SWITCHING_PROTOCOLS = 101
_KEY_BYTES = 16
_ACCEPT_SUFFIX = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # fixed by RFC 6455
_STATUS_LINE_START = b"HTTP/1."


class BadResponse(ConnectionError):
    """What answered does not speak the protocol."""


def base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def request_head(method: str, target: str, headers: Mapping[str, str]) -> bytes:
    """Characters that could end a header's line are left out of its value."""
    head = [f"{method} {target} HTTP/1.1"]
    for name, value in headers.items():
        head.append(f"{name}: {''.join(filter(str.isprintable, value))}")
    return "\r\n".join([*head, "", ""]).encode()


class ResponseHead:
    """Raises BadResponse. The names of `headers` are in lower case."""

    def __init__(self, head: bytes) -> None:
        status_line, *fields = head.decode("latin-1").split("\n")
        version, _, rest = status_line.strip().partition(" ")
        status, _, self.reason = rest.partition(" ")
        if not (version.startswith("HTTP/1.") and len(status) == 3 and status.isdecimal()):
            raise BadResponse("its answer is not HTTP")
        self.status = int(status)
        self.headers: dict[str, str] = {}
        for field in fields:
            name, _, value = field.partition(":")
            earlier = self.headers.get(name.lower())
            value = value.strip()
            self.headers[name.lower()] = value if earlier is None else f"{earlier}, {value}"


class HeadReader:
    """Finds the head of a response in received bytes, passing over interim responses."""

    def __init__(self) -> None:
        self.received = b""  # from the start of the final response
        self.rest = b""  # what followed its head

    def feed(self, data: bytes) -> ResponseHead | None:
        """Returns None until the head is whole. Raises BadResponse."""
        self.received += data
        while _STATUS_LINE_START.startswith(self.received[: len(_STATUS_LINE_START)]):
            end = re.search(rb"\n\r?\n", self.received[:MAX_HEAD_BYTES])
            if end is None and len(self.received) >= MAX_HEAD_BYTES:
                raise BadResponse("its answer's headers are too long")
            if end is None:
                return None
            head = ResponseHead(self.received[: end.start()])
            self.rest = self.received[end.end() :]
            if head.status >= 200 or head.status == SWITCHING_PROTOCOLS:
                return head
            self.received = self.rest
        raise BadResponse("its answer is not HTTP")


class WebSocketUpgrade:
    """One attempt to open a WebSocket. Send `request`, then `check` a 101 response."""

    def __init__(self, path: str, headers: Mapping[str, str]) -> None:
        self._key = base64(os.urandom(_KEY_BYTES))
        offered = headers.get("Sec-WebSocket-Protocol", "")
        self._protocols = [name.strip() for name in offered.split(",")]
        upgrade = {
            "Upgrade": "websocket",
            "Connection": "Upgrade",
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Key": self._key,
        }
        self.request = request_head("GET", path, {**headers, **upgrade})

    def check(self, response: ResponseHead) -> None:
        """Raises BadResponse unless `response` accepts this very request."""
        headers = response.headers
        connection = headers.get("connection", "").lower().replace(",", " ").split()
        if headers.get("upgrade", "").lower() != "websocket" or "upgrade" not in connection:
            raise BadResponse("it did not upgrade to a WebSocket")
        expected = base64(sha1((self._key + _ACCEPT_SUFFIX).encode()).digest())
        if headers.get("sec-websocket-accept") != expected:
            raise BadResponse("its Sec-WebSocket-Accept does not match our key")
        if headers.get("sec-websocket-extensions"):
            raise BadResponse("it chose a WebSocket extension that was not offered")
        protocol = headers.get("sec-websocket-protocol")
        if protocol and protocol not in self._protocols:
            raise BadResponse("it chose a WebSocket subprotocol that was not offered")
