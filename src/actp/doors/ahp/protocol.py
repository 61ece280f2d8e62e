"""AHP's constants and formats: versions, error codes, statuses, URIs and times."""

import base64
import re
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import msgspec

from actp.wire import rpc
from actp.wire.rpc import RpcError

ROOT = "ahp-root://"
SESSION_SCHEME = "ahp-session"
CHAT_PREFIX = "ahp-chat://default/"  # VS Code computes this name, so every client is given it
VERSIONS = ("1.0.0", "0.9.0")  # and whatever later 1.x or 0.9.x a client offers
MAX_ID_CHARACTERS = 256  # of the ids that clients choose

NO_SESSION = -32001
NO_PROVIDER = -32002
SESSION_EXISTS = -32003
TURN_RUNNING = -32004
NO_VERSION = -32005
AUTH_REQUIRED = -32007
NOT_FOUND = -32008
DENIED = -32009

IDLE = 1
FAILED = 2
WORKING = 8
NEEDS_INPUT = 24
READ = 32  # a flag on top of those

_EPOCH = datetime.fromtimestamp(0, UTC)

T = TypeVar("T")


def invalid(message: str) -> RpcError:
    return RpcError(rpc.INVALID_PARAMS, message)


def field(source: dict[str, Any], name: str, kind: type[T], default: T | None = None) -> T:
    """One of a client's parameters. With no `default` it is required. Raises RpcError."""
    if source.get(name) is None and default is not None:
        return default
    try:
        return msgspec.convert(source.get(name), kind)
    except msgspec.ValidationError as error:
        raise invalid(f"cannot read `{name}`: {error}") from None


def chosen_id(name: str, id: str) -> str:
    if not (0 < len(id) <= MAX_ID_CHARACTERS and id.isprintable()):
        raise invalid(f"{name} must be 1 to {MAX_ID_CHARACTERS} printable characters")
    return id


def choose_version(offered: list[str]) -> str:
    usable = [v for v in offered if re.fullmatch(r"(0\.9|1\.[0-9]{1,9})\.[0-9]{1,9}", v)]
    if not usable:
        message = "this host speaks AHP 0.9.x and 1.x; update the client"
        raise RpcError(NO_VERSION, message, {"supportedVersions": VERSIONS})
    return max(usable, key=lambda version: [int(number) for number in version.split(".")])


def chat_uri(session_uri: str) -> str:
    return CHAT_PREFIX + base64.urlsafe_b64encode(session_uri.encode()).decode().rstrip("=")


def session_uri(channel: str) -> str:
    """The session that a chat belongs to. Any other channel is given back."""
    try:
        found = base64.urlsafe_b64decode(channel.removeprefix(CHAT_PREFIX) + "==").decode()
    except ValueError:
        return channel
    return found if chat_uri(found) == channel else channel


def session_id(uri: str) -> str:
    """The ID of `scheme:/ID`, or the empty string. Clients differ in the scheme."""
    found = re.fullmatch(r"\w[\w+.-]{0,255}:/([^/].*)", uri, re.ASCII)
    return found[1] if found and uri.isprintable() else ""


def milliseconds(seconds: float) -> int:
    return int(seconds * 1000)


def timestamp(seconds: float) -> str:
    return _format(_EPOCH + timedelta(milliseconds=milliseconds(seconds)))


def later(start: str, duration_ms: int) -> str:
    return _format(datetime.fromisoformat(start) + timedelta(milliseconds=duration_ms))


def _format(moment: datetime) -> str:
    """As JavaScript's `toISOString` writes it."""
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
