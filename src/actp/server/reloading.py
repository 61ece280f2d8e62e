"""Takes up changes to the settings and tokens files while the server runs."""

import asyncio
import logging
import socket
from collections.abc import Callable

from actp.config.fleet import fleet_tokens
from actp.config.home import stamp
from actp.config.settings import ServerSettings, load_settings
from actp.config.tokens import load_tokens
from actp.core import lifecycle
from actp.core.policy import Rules
from actp.errors import ActpError
from actp.server.hub import Hub

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5  # between looks at the files that hold tokens


def make_rules(server: ServerSettings) -> Rules:
    tokens = load_tokens(server) | fleet_tokens(server)
    return Rules(server, tokens, server.name or socket.gethostname())


class Reloader:
    def __init__(self, hub: Hub, settings_path: str, on_reload: Callable[[], None]) -> None:
        self._hub = hub
        self._settings_path = settings_path
        self._on_reload = on_reload
        self._stamps = {settings_path: stamp(settings_path)}

    def reload(self) -> None:
        """Take up the settings file. A bad one changes nothing."""
        try:
            rules = make_rules(load_settings(self._settings_path).require_server())
        except ActpError as error:
            return log.error("keeping the settings in force: %s", error)
        self._apply(rules)
        self._on_reload()
        return log.info("settings reloaded")

    def refresh(self) -> None:
        """Take up what has changed on the disk."""
        if self._changed(self._settings_path):
            self.reload()
        if self._changed(self._hub.rules.server.tokens_file):
            try:
                self._apply(make_rules(self._hub.rules.server))
            except ActpError as error:
                log.error("keeping the tokens in force: %s", error)

    def _changed(self, path: str) -> bool:
        before, self._stamps[path] = self._stamps.get(path), stamp(path)
        return before != self._stamps[path]

    def _apply(self, rules: Rules) -> None:
        with self._hub.step() as board:
            lifecycle.apply_rules(board, rules)

    async def watch_files(self) -> None:
        while True:
            self.refresh()
            await asyncio.sleep(WATCH_SECONDS)
