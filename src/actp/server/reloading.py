"""Applies changes to the settings and tokens files while the server runs."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable

from actp.config import copies, last_run
from actp.config.fleet import fleet_tokens
from actp.config.reading import Document
from actp.config.schema import Token
from actp.config.settings import ServerSettings, parse_settings
from actp.config.tokens import load_tokens
from actp.config.values import FLEET_PREFIX
from actp.core import lifecycle
from actp.core.policy import Rules
from actp.errors import ActpError
from actp.server.hub import Hub
from actp.server.paths import real_workspaces
from actp.server.run_sockets import mcp_shim
from actp.server.watching import WatchedFile, wait_while_saving

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.25  # between looks at the files
RETRY_SECONDS = 2.0  # before a refused file is tried again: the cause may lie in another file
READ_AT_START = ("listen", "tls_cert", "tls_key", "insecure_listen", "fleet", "log_dir")


def make_rules(server: ServerSettings) -> Rules:
    """The rules to start with. Raises ActpError."""
    wait_while_saving(server.tokens_file)
    return _rules(server, load_tokens(server) | fleet_tokens(server))


def _rules(server: ServerSettings, tokens: dict[str, Token]) -> Rules:
    host = server.name or socket.gethostname()
    shim = mcp_shim(server.state_dir)
    return Rules(server, tokens, real_workspaces(server), host, copies.root(), shim)


class _Source:
    """A watched file, and why its last save is not in force."""

    def __init__(self, path: str, what: str) -> None:
        self.file = WatchedFile(path)
        self._what = what
        self._error = ""
        # The rules in force were read before this file was, so the first look applies it.
        self._due_at: float | None = 0.0

    @property
    def problem(self) -> str:
        if self.file.stalled:
            reason = f"{self.file.path} is missing, empty or still being written"
        else:
            reason = self._error
        return reason and f"keeping the {self._what} in force: {reason}"

    def update(self, apply: Callable[[str], None], *, forced: bool) -> None:
        """Call `apply` with the text, if that is new or was refused a while ago."""
        try:
            saved = self.file.poll(wait_to_settle=not forced)
        except ActpError as error:
            return self._fail(error)
        if saved or forced or (self._due_at is not None and time.monotonic() >= self._due_at):
            try:
                apply(self.file.text)
            except (ActpError, OSError) as error:
                return self._fail(error)
            self._error = ""
            self._due_at = None
        return None

    def _fail(self, error: Exception) -> None:
        if str(error) != self._error:
            log.error("keeping the %s in force: %s", self._what, error)
        self._error = str(error)
        self._due_at = time.monotonic() + RETRY_SECONDS


class Reloader:
    """A file that is wrong, unreadable or half saved changes nothing."""

    def __init__(self, hub: Hub, settings_path: str, on_reload: Callable[[], None]) -> None:
        self._hub = hub
        self._on_reload = on_reload
        self._started_with = hub.rules.server
        self._wanted_state_dir = self._started_with.state_dir
        self._settings = _Source(settings_path, "settings")
        self._tokens = _Source(self._started_with.tokens_file, "tokens")
        self._valid_tokens_text = self._tokens.file.text
        self._first_look = True
        last_run.record(settings_path, self._started_with)

    @property
    def problem(self) -> str:
        """Why the files and the running server differ, or ""."""
        self.refresh()
        problems = (self._settings.problem, self._tokens.problem, self._needs_restart())
        return " ".join(problem.rstrip(".") + "." for problem in problems if problem)

    def reload(self) -> None:
        """Apply both files now: whoever asks for this has finished saving them."""
        self._update(forced=True)

    def refresh(self) -> None:
        """Apply what has been saved since the last call."""
        self._update(forced=False)

    async def watch_files(self) -> None:
        while True:
            self.refresh()
            await asyncio.sleep(WATCH_SECONDS)

    def _update(self, *, forced: bool) -> None:
        self._settings.update(self._apply_settings, forced=forced)
        self._tokens.update(self._apply_tokens, forced=forced)
        self._first_look = False

    def _apply_settings(self, text: str) -> None:
        path = self._settings.file.path
        server = parse_settings(Document(path, text)).require_server()
        if self._first_look and server == self._started_with:
            return
        # The journal and the keepers stay where they are for as long as this process runs.
        wanted_state_dir = server.state_dir
        server.state_dir = self._started_with.state_dir
        if server.tokens_file == self._tokens.file.path:
            self._apply(server, self._tokens_for(server))
        else:
            self._move_tokens(server)
            last_run.record(path, server)
        self._wanted_state_dir = wanted_state_dir
        self._on_reload()
        log.info("settings reloaded")

    def _tokens_for(self, server: ServerSettings) -> dict[str, Token]:
        """A mistake in the tokens file must not hold up the settings."""
        try:
            return load_tokens(server, self._tokens.file.text)
        except ActpError:
            return load_tokens(server, self._valid_tokens_text)

    def _move_tokens(self, server: ServerSettings) -> None:
        source = _Source(server.tokens_file, "tokens")
        try:
            self._apply(server, load_tokens(server, source.file.text))
        except ActpError:
            source.file.close()
            raise
        self._tokens.file.close()
        self._tokens = source
        self._valid_tokens_text = source.file.text

    def _apply_tokens(self, text: str) -> None:
        server = self._hub.rules.server
        self._apply(server, load_tokens(server, text))
        self._valid_tokens_text = text

    def _apply(self, server: ServerSettings, tokens: dict[str, Token]) -> None:
        # The fleet's tokens in memory are never older than their copy on disk.
        in_force = self._hub.rules.tokens if server.fleet else {}
        from_fleet = {name: t for name, t in in_force.items() if name.startswith(FLEET_PREFIX)}
        with self._hub.step() as board:
            lifecycle.apply_rules(board, _rules(server, tokens | from_fleet))

    def _needs_restart(self) -> str:
        old = self._started_with
        if self._wanted_state_dir != old.state_dir:
            return "the new state_dir applies after `actp stop` and a new start"
        new = self._hub.rules.server
        keys = [key for key in READ_AT_START if getattr(new, key) != getattr(old, key)]
        return f"the change to {', '.join(keys)} applies after `actp restart`" if keys else ""
