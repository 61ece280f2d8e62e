"""Folders as messages name them, on whichever system they were written."""

import re
from collections.abc import Mapping

WORKSPACE_SCHEME = "actp://"


def swap_prefix(path: str, maps: Mapping[str, str]) -> str | None:
    """`path` with the longest key of `maps` that it lies in replaced by that key's value."""
    path = path.replace("\\", "/")
    best: tuple[int, str] | None = None
    for source, target in maps.items():
        prefix = source.replace("\\", "/").rstrip("/")
        head, rest = path[: len(prefix)], path[len(prefix) :]
        on_windows = re.match(r"[A-Za-z]:|//", prefix)
        same = head.lower() == prefix.lower() if on_windows else head == prefix
        if same and rest[:1] in ("", "/") and path and (best is None or len(prefix) > best[0]):
            best = len(prefix), (target.rstrip("/") + rest) or target
    return best[1] if best else None
