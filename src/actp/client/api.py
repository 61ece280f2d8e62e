"""Calls to a server's HTTP API."""

from typing import Any

from actp.client import net
from actp.client.target import Target
from actp.errors import ActpError
from actp.wire.jsontext import value

TIMEOUT_SECONDS = 15.0


def request(target: Target, method: str, path: str) -> bytes:
    """The answer's body. Raises Refused or ActpError."""
    headers = {"Connection": "close"} | ({} if method == "GET" else {"Content-Length": "0"})
    with (
        net.connected(target, TIMEOUT_SECONDS) as connection,
        connection,
        net.send_request(connection, target, method, path, headers) as reader,
        net.response(reader, method) as answer,
    ):
        if answer.status != 200:
            raise net.refusal(target, answer)
        return answer.read()


def get_json(target: Target, path: str) -> dict[str, Any]:
    found = value(request(target, "GET", path))
    if not isinstance(found, dict):
        raise ActpError(f"no actp server answers at {target.shown} (its answer is not JSON)")
    return found
