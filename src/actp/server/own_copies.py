"""Makes the copies that wait until they are first named: a user's own copy of a workspace, for a
token with `own_copy`, and that of a job which was cancelled before it started."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from actp.config import copies as layout
from actp.config.tokens import Token
from actp.errors import ActpError
from actp.server import paths
from actp.server.copies import Copies
from actp.server.hub import Hub
from actp.server.paths import Found


class OwnCopies:
    """Its methods block."""

    def __init__(self, hub: Hub, copies: Copies) -> None:
        self._hub = hub
        self._copies = copies
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)  # by folder
        self._locks_lock = threading.Lock()
        hub.look_up = self.look_up

    def look_up(self, token: str, wanted: Iterable[str]) -> dict[str, Found]:
        """As `paths.look_up`, once the token's copies that hold these paths are made."""
        wanted = list(wanted)
        holder = self._hub.rules.tokens.get(token)
        if holder is None:
            return paths.look_up(wanted)
        holding = {path: self._copies.holding(path) for path in wanted}
        problems = {folder: self._make(holder, folder) for folder in set(holding.values())}
        found = paths.look_up(wanted)
        return {path: found[path]._replace(problem=problems[holding[path]]) for path in found}

    def _make(self, token: Token, folder: str) -> str:
        """Returns why it failed, or ""."""
        if not folder or os.path.isdir(folder):
            return ""
        if layout.is_own_copy(folder):
            return self._make_own(token, folder)
        area = layout.area(self._hub.rules.copies, token.user, sandboxed=token.sandboxed)
        if os.path.dirname(folder) != area:
            return ""
        try:
            about = self._copies.about(folder)
            if about is None:
                return "this copy has been removed"
            if about.kind == "fork":
                self._copies.build(token, folder)
        except (ActpError, OSError) as error:
            return str(error).rstrip(".")
        return ""

    def _make_own(self, token: Token, folder: str) -> str:
        rules = self._hub.rules
        name = next((n for n, path in rules.workspaces_of(token).items() if path == folder), None)
        if name is None:
            return ""
        with self._locks_lock:
            lock = self._locks[folder]
        try:
            with lock:
                if not os.path.isdir(folder):
                    self._copy(token, rules.originals_of(token)[name], folder)
        except (ActpError, OSError) as error:
            return f"your own copy of workspace {name} cannot be made: {str(error).rstrip('.')}"
        return ""

    def _copy(self, token: Token, original: str, folder: str) -> None:
        source = self._copies.workspace(original)
        if source is None or not os.path.isdir(original):
            raise ActpError("it is missing, or holds actp's own files")
        if not Path(original, ".git").exists() and any(Path(original).glob("*/.git")):
            raise ActpError("it holds repositories; make each of them a workspace")
        self._copies.fork(token, source, folder)
        self._copies.build(token, folder)
