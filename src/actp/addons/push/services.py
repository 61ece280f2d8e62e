"""Calls to push services.

A device names the address, so only the browsers' own services and the owner's `push_origins` are
called, and no redirect is followed. Otherwise a token could reach into the server's network.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from actp.errors import Refused
from actp.net import tcp
from actp.net.dialler import TcpDialler
from actp.net.endpoint import endpoint_of
from actp.net.http_client import COMMON_HEADERS

TIMEOUT_SECONDS = 15.0
REPLY_BYTES = 300
# Strict enough that no two parsers can disagree about the host.
_ADDRESS = re.compile(r"(https?://[a-z0-9.-]{1,253}(?::[0-9]{1,5})?)(/[!-~]{0,2000})")
_BROWSERS_SERVICES = re.compile(
    r"https://(fcm\.googleapis\.com|jmt17\.google\.com|updates\.push\.services\.mozilla\.com"
    r"|[a-z0-9-]+\.push\.apple\.com|[a-z0-9-]+\.notify\.windows\.com)"
)


class Address(NamedTuple):
    origin: str
    path: str


class Reply(NamedTuple):
    status: int
    text: str


def allowed_address(endpoint: str, own_origins: Collection[str]) -> Address:
    """Raises Refused."""
    found = _ADDRESS.fullmatch(endpoint)
    if found is None:
        raise Refused(400, "bad_subscription", "The browser gave no usable address for its pushes.")
    origin = found[1]
    is_owners = origin in (each.rstrip("/") for each in own_origins)
    if not (is_owners or _BROWSERS_SERVICES.fullmatch(origin)):
        message = (
            f"{origin} is not a push service that actp knows. "
            "To use it, add it to `push_origins` in the server's settings."
        )
        raise Refused(403, "unknown_push_service", message)
    return Address(origin, found[2])


def post(address: Address, headers: Mapping[str, str], body: bytes) -> Reply:
    """Blocks. Raises OSError, ValueError or ActpError."""
    from http.client import HTTPConnection, HTTPException

    endpoint = endpoint_of(address.origin)
    headers = {"Host": endpoint.host_header, **COMMON_HEADERS, **headers}
    with TcpDialler(endpoint).dial(tcp.Deadline(TIMEOUT_SECONDS)) as connection:
        connection.settimeout(TIMEOUT_SECONDS)
        client = HTTPConnection(endpoint.host, endpoint.port)
        client.sock = connection
        try:
            client.request("POST", address.path, body, headers)
            with client.getresponse() as response:
                text = response.read(REPLY_BYTES).decode(errors="replace")
                return Reply(response.status, " ".join(text.split()))
        except HTTPException:
            raise ConnectionError("its answer is not HTTP") from None
