"""Requests to a server with its token, and what to tell a person when they fail."""

from collections.abc import Mapping
from typing import Any

from actp.client.target import SshTarget, Target
from actp.errors import ActpError, Refused
from actp.net import http_client, tcp
from actp.net.blocking_socket import BlockingSocket
from actp.net.dialler import Dialler
from actp.net.http_client import StatusError
from actp.wire.jsontext import text, value

TIMEOUT_SECONDS = 15.0
UNAUTHORIZED = 401


def request(
    target: Target, method: str, path: str, body: bytes = b"", timeout: float = TIMEOUT_SECONDS
) -> bytes:
    """Returns the response's body. Raises Refused for actp's own refusals, else ActpError."""
    try:
        with http_client.request(
            target.dialler(), method, target.prefix + path, _headers(target), timeout, body
        ) as response:
            return response.read()
    except OSError as error:
        raise _explain(target, error) from None


def get_json(target: Target, path: str, key: str = "") -> dict[str, Any]:
    """Raises ActpError, also if the answer lacks `key`, as another program's would."""
    found = value(request(target, "GET", path))
    if not isinstance(found, dict):
        raise ActpError(f"no actp server answers at {target.shown} (its answer is not JSON)")
    if key and key not in found:
        raise ActpError(f"no actp server answers at {target.shown}. Check the URL.")
    return found


def open_websocket(
    target: Target, dialler: Dialler, path: str, headers: Mapping[str, str], timeout: float
) -> tuple[BlockingSocket, dict[str, str]]:
    """Returns the socket and the response's headers. Raises as `request` does."""
    headers = {**_headers(target), **headers}
    try:
        return http_client.open_websocket(dialler, target.prefix + path, headers, timeout)
    except OSError as error:
        raise _explain(target, error) from None


def _headers(target: Target) -> dict[str, str]:
    return {"Host": target.host_header, "Authorization": f"Bearer {target.token}"}


def _explain(target: Target, error: OSError) -> ActpError:
    if isinstance(error, StatusError):
        code = text(error.body, "error")
        message = text(error.body, "message")
        if code and message and code != "not_found":
            return _refusal(target, error.status, code, message)
        if error.location:
            return ActpError(
                f"{target.shown} redirects to {error.location} ({error}). A token never follows a "
                "redirect; use the server's own URL."
            )
    advice = "Check the URL, and that `actp serve` runs there."
    if isinstance(target, SshTarget):
        advice = f"`actp up {target.name}` checks the host, and starts the server."
    if target.host.endswith(".trycloudflare.com"):
        advice = "A quick tunnel's address changes when it restarts; copy the current one."
    return ActpError(f"no actp server answers at {target.shown} ({tcp.describe(error)}). {advice}")


def _refusal(target: Target, status: int, code: str, message: str) -> Refused:
    advice = {
        "unauthorized": "Make one with `actp token create` on that machine, and save it here with "
        "`actp remote add`.",
        "unknown_agent": f"`actp agents {target.name}` lists its agents.",
        "forbidden": f"`actp agents {target.name}` lists those that it may.",
        "upgrade_required": "A proxy in between must pass on the Upgrade and Connection headers.",
    }.get(code)
    if status == UNAUTHORIZED:
        if isinstance(target, SshTarget):
            advice = f"`actp up {target.name}` gets a new one."
        message = f"{target.name} refused your token: {message}"
    return Refused(status, code, f"{message}. {advice}" if advice else message)
