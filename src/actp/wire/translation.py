"""Paths in messages, between a client's folders and the agent's. No I/O.

Only the members that ACP defines as paths change: never prose, file contents or a tool's raw input.
"""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Raw

from actp.wire import acp, rpc
from actp.wire.folders import WORKSPACE_SCHEME, swap_prefix, swap_uri
from actp.wire.jsontext import Members, elements, encode, members, text, value
from actp.wire.rpc import Message

# In `initialize`, the `_meta` of the client's capabilities lists the server's folders by this key.
# The `_meta` of the answer then gives each one's path, as the agent will write it.
FOLDERS_KEY = "actp/folders"
MAX_FOLDERS = 256

MAX_DEPTH = 8  # of objects; no path that ACP defines lies deeper

_PATHS = frozenset(("path", "oldPath", "cwd", "additionalDirectories", "uri"))
_PARENTS = {"update", "toolCall", "subject", "plan", "locations", "changes"}
_PARENTS |= {"prompt", "content", "resource", "sessions"}
_PATH_MARKERS = (b'"path"', b'"uri"', b'"cwd"', b'"additionalDirectories"')  # no text chunk has one
_SHOWN_METHODS = ("session/update", acp.PERMISSION)


class Translation:
    """Serves one link. `cwd` replaces every session's folder; `maps` lead to the server's."""

    def __init__(self, cwd: str | None = None, maps: Mapping[str, str] = {}) -> None:
        self._cwd = cwd
        self._maps = maps
        self.changes_anything = bool(cwd or maps)
        self._initializing: set[bytes] = set()
        self._listing: dict[bytes, dict[str, str]] = {}  # by open `session/list`: its `cwd`
        self._set_server_paths({})

    def _set_server_paths(self, paths: Members) -> None:
        resolved = {ours: text(paths, theirs) or theirs for ours, theirs in self._maps.items()}
        self._onward = {k: v for k, v in resolved.items() if not v.startswith(WORKSPACE_SCHEME)}
        # Where two of the client's folders lead to one, the first is the way back.
        pairs = [*self._maps.items(), *resolved.items()]
        self._back = {theirs: ours for ours, theirs in reversed(pairs)}

    def client_path(self, path: str) -> str | None:
        """The client's name for a path of the server's, if a map gives it one."""
        return swap_prefix(path, self._back)

    def to_server(self, message: Message) -> bool:
        """Translate the parameters in place. True if they may have changed."""
        if not self.changes_anything:
            return False
        if message.method == "initialize":
            return self._ask_for_paths(message)
        if message.method == "session/prompt":
            return _translate(message.params, self._onward)
        return message.method in acp.SETUP_METHODS and self._translate_setup(message)

    def _ask_for_paths(self, message: Message) -> bool:
        if not (self._maps and message.params) or message.id is None:
            return False
        self._initializing.add(rpc.id_key(message.id))
        params = message.params
        key = "capabilities" if "info" in params else "clientCapabilities"  # ACP v2 and v1
        offered = members(params.get(key)) or {}
        meta = members(offered.get("_meta")) or {}
        asked_by_client = map(text, elements(meta.get(FOLDERS_KEY)))
        meta[FOLDERS_KEY] = sorted({*self._maps.values(), *asked_by_client})
        params[key] = Raw(encode(offered | {"_meta": meta}))
        return True

    def _translate_setup(self, message: Message) -> bool:
        params = message.params
        listing = message.method == "session/list"
        given = value(params.get("cwd"))
        _translate(params, self._maps)
        if self._cwd and (given is not None or not listing):
            params["cwd"] = self._cwd
        if listing and message.id is not None:
            own = {text(params, "cwd"): given} if isinstance(given, str) else {}
            self._listing[rpc.id_key(message.id)] = own
        return bool(params)

    def to_client(self, batch: list[bytes]) -> list[bytes]:
        """Translates lines for the client. A batch that has no paths is not parsed."""
        markers: tuple[bytes, ...] = _PATH_MARKERS if self._back else ()
        if self._initializing or self._listing:  # an answer is awaited
            markers += (b'"id"',)
        if not markers or not _has_any(b"".join(batch), markers):
            return batch
        return [self._for_client(line) if _has_any(line, markers) else line for line in batch]

    def _for_client(self, line: bytes) -> bytes:
        message = rpc.parse(line)
        if message and message.method in _SHOWN_METHODS and _translate(message.params, self._back):
            return message.changed(params=message.params)
        if message is None or message.method or message.id is None:
            return line
        key = rpc.id_key(message.id)
        result = members(message.fields.get("result")) or {}
        if key in self._initializing:
            self._initializing.remove(key)
            meta = members(result.get("_meta")) or {}
            self._set_server_paths(members(meta.get(FOLDERS_KEY)) or {})
        elif key in self._listing and _translate(result, self._back | self._listing.pop(key)):
            return message.changed(result=result)
        return line


def _has_any(data: bytes, markers: tuple[bytes, ...]) -> bool:
    return any(marker in data for marker in markers)


def _translate(holder: Members, maps: Mapping[str, str], depth: int = 0) -> bool:
    """Change the paths in and below `holder`. True if there were any."""
    if not maps or depth >= MAX_DEPTH:
        return False
    changed = {}
    for key, item in holder.items():
        if key in _PATHS:
            changed[key] = _swapped(value(item), swap_uri if key == "uri" else swap_prefix, maps)
        elif key in _PARENTS:
            changed[key] = _translate_nested(
                item if isinstance(item, Raw) else encode(item), maps, depth + 1
            )
    holder |= {key: item for key, item in changed.items() if item}
    return any(changed.values())


def _swapped(item: Any, swap: Callable[..., str | None], maps: Mapping[str, str]) -> Any:
    """A path, or a list of paths, changed; None if nothing is."""
    if isinstance(item, list):
        return _merged([isinstance(path, str) and swap(path, maps) for path in item], item)
    return swap(item, maps) if isinstance(item, str) else None


def _translate_nested(item: Raw | bytes, maps: Mapping[str, str], depth: int) -> Any:
    """An object, or a list of objects, with its paths changed; None if it has none."""

    def changed(entry: Any) -> Members | None:
        child = entry if isinstance(entry, dict) else members(entry)
        return child if child and _translate(child, maps, depth) else None

    if bytes(memoryview(item)[:1]) != b"[":
        return changed(item)
    entries = elements(item)
    return _merged(list(map(changed, entries)), entries)


def _merged(changes: list[Any], items: list[Any]) -> list[Any] | None:
    return [new or old for new, old in zip(changes, items, strict=True)] if any(changes) else None
