"""Reads from the disk what the core needs to know of folders."""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from actp.config.schema import ServerSettings
from actp.core.folders import Found as Found

MAX_RUNNING_LOOKUPS = 16  # for each token; each takes a thread


class Lookup(NamedTuple):
    token: str
    paths: tuple[str, ...]
    waiter: int


class LookupQueue:
    """Decides which look-ups run. Those of the same paths take turns, so that a folder that hangs
    takes one of a token's threads, however often it is asked for."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Lookup]] = {}  # by token
        self._running: dict[str, set[tuple[str, ...]]] = {}

    def add(self, lookup: Lookup) -> None:
        self._waiting.setdefault(lookup.token, []).append(lookup)

    def finish(self, lookup: Lookup) -> None:
        self._running[lookup.token].discard(lookup.paths)

    def take_ready(self, token: str, is_waiting: Callable[[int], bool]) -> list[Lookup]:
        """Those to start now. Call `finish` for each."""
        running = self._running.setdefault(token, set())
        ready = []
        left = []
        for lookup in self._waiting.get(token, ()):
            if not is_waiting(lookup.waiter):
                continue
            if len(running) >= MAX_RUNNING_LOOKUPS or lookup.paths in running:
                left.append(lookup)
            else:
                running.add(lookup.paths)
                ready.append(lookup)
        self._waiting[token] = left
        return ready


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
