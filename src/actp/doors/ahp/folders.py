"""What a folder picker may see: the token's workspaces, and the way down to them."""

import os
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from actp.doors.ahp import protocol
from actp.doors.placeholders import is_placeholder
from actp.wire.folders import MAX_PATH_CHARACTERS
from actp.wire.jsontext import Json
from actp.wire.rpc import RpcError


def path_of(uri: str) -> str:
    """Raises RpcError for anything but a `file:` URI of this machine."""
    from urllib.request import url2pathname  # slow to import

    try:
        parts = urlsplit(uri)
        path = url2pathname(parts.path or "/")
        if len(path) > MAX_PATH_CHARACTERS:
            raise protocol.invalid(f"a path may have {MAX_PATH_CHARACTERS:,} characters")
        nameable = b"\0" not in path.encode()  # half a surrogate pair raises
        if parts.scheme == "file" and not parts.netloc and nameable and Path(path).root:
            return path
    except ValueError:
        pass
    raise protocol.invalid(f"{uri} is not a folder on the host; write it as file:///PATH")


@lru_cache(1024)  # the session list is made anew at every look
def uri_of(path: str) -> str:
    return Path(path).as_uri()


def _find(uri: str, workspaces: list[str]) -> tuple[Path, list[str] | None]:
    """The real path, and for a folder above the workspaces, the names that lead to them."""
    path = Path(os.path.realpath(path_of(uri)))
    roots = [Path(os.path.realpath(each)) for each in workspaces]
    if any(path.is_relative_to(root) for root in roots):
        return path, None
    below = {root.relative_to(path).parts[0] for root in roots if root.is_relative_to(path)}
    if not below:
        raise RpcError(protocol.DENIED, f"{uri} is outside this token's workspaces")
    return path, sorted(below)


def _unreadable(uri: str, error: OSError) -> RpcError:
    code = protocol.DENIED if isinstance(error, PermissionError) else protocol.NOT_FOUND
    return RpcError(code, f"cannot read {uri}: {error.strerror}")


def _type(path: Path) -> str:
    return "directory" if os.path.isdir(path) else "file"


def listing(uri: str, workspaces: list[str]) -> Json:
    path, names = _find(uri, workspaces)
    try:
        names = names or sorted(n for n in os.listdir(path) if not is_placeholder(str(path / n)))
    except OSError as error:
        raise _unreadable(uri, error) from None
    return {"entries": [{"name": name, "type": _type(path / name)} for name in names]}


def resolved(uri: str, workspaces: list[str]) -> Json:
    path, _ = _find(uri, workspaces)
    try:
        path.stat()
    except OSError as error:
        raise _unreadable(uri, error) from None
    return {"uri": path.as_uri(), "type": _type(path)}
