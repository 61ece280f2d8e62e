"""Folders as messages name them, on whichever system they were written."""

import re
from collections.abc import Mapping

WORKSPACE_SCHEME = "actp://"
MAX_PATH_CHARACTERS = 4096  # resolving a path takes time in the square of its length

_WINDOWS = r"[A-Za-z]:|[/\\]{2}"  # a drive or a share


def is_windows(path: str) -> bool:
    return re.match(_WINDOWS, path) is not None


def swap_prefix(path: str, maps: Mapping[str, str]) -> str | None:
    """`path` with the longest key of `maps` that it lies in replaced by that key's value."""
    if (found := _match(path, maps)) is None:
        return None
    target, rest = found
    separator = "\\" if is_windows(target) and "\\" in target else "/"
    return separator.join([target.rstrip(separator), *rest]) if rest else target


def swap_uri(uri: str, maps: Mapping[str, str]) -> str | None:
    """As `swap_prefix`, for a `file:` URI or a path. What follows the folder is not respelled."""
    from urllib.parse import quote, unquote

    parts = re.fullmatch(r"(?is)file:(?://localhost(?=/)|//(?=/|[a-z]:))?([^?#]*)(.*)", uri)
    if parts is None:
        return swap_prefix(uri, maps)
    written = re.sub(r"(?i)^/(?=[a-z](:|%3a))", "", parts[1])
    if is_windows(unquote(written)):
        written = re.sub(r"(?i)\\|%5c", "/", written)
    if (found := _match(unquote(written), maps)) is None:
        return None
    target, rest = found
    folder = quote(_with_forward_slashes(target).rstrip("/"), safe="/:$@", errors="replace")
    if folder.startswith("//"):  # a share
        start = "file:"
    elif is_windows(target):
        start = "file:///"
    else:
        start = "file://"
    kept = written.split("/")[-len(rest) :] if rest else []
    return "/".join([start + folder, *kept]) + parts[2]


def swap_in_text(words: str, maps: Mapping[str, str]) -> str:
    """Replaces each key of `maps` where the text spells it out as a folder."""
    found = [folder for folder in sorted(maps, key=len, reverse=True) if folder in words]
    if not found:
        return words
    # Not the end of a longer path, nor the start of a longer name. A full stop may follow.
    folders = "|".join(map(re.escape, found))
    pattern = rf"(?<![\w.~-])(?:{folders})(?![\w-]|\.\w)"
    return re.sub(pattern, lambda match: maps[match[0]], words)


def _with_forward_slashes(path: str) -> str:
    """Changes only a Windows path. In any other, a backslash is part of a name."""
    return path.replace("\\", "/") if is_windows(path) else path


def _match(path: str, maps: Mapping[str, str]) -> tuple[str, list[str]] | None:
    """The value of the longest key that `path` lies in, and the names below that key."""
    if not path:
        return None
    names = _with_forward_slashes(path).split("/")
    best: tuple[str, list[str]] | None = None
    for source, target in maps.items():
        prefix = _with_forward_slashes(source).rstrip("/")
        depth = prefix.count("/") + 1
        head = "/".join(names[:depth])
        rest = names[depth:]
        same = head.lower() == prefix.lower() if is_windows(source) else head == prefix
        if same and (best is None or len(rest) < len(best[1])):
            best = target, rest
    return best
