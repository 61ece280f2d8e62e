"""Reads from the disk what the core needs to know of folders."""

import os
from collections.abc import Iterable

from actp.config.schema import ServerSettings
from actp.core.folders import Found


def look_up(paths: Iterable[str]) -> dict[str, Found]:
    """Blocks, and for long on a network disk that has gone."""
    real_paths = {path: _real_path(path) for path in set(paths)}
    return {path: Found(real, os.path.isdir(real)) for path, real in real_paths.items()}


def real_workspaces(server: ServerSettings) -> dict[str, str]:
    return {space.name: _real_path(space.path) for space in server.workspaces}


def _real_path(path: str) -> str:
    try:
        real = os.path.realpath(path)
        real.encode()  # JSON cannot carry a name that is not UTF-8
    except ValueError:  # that, or a NUL
        return ""
    return real
