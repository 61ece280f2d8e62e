"""This machine, as the dashboard and the tray see it. Methods block, and raise ActpError."""

import os
import subprocess
import threading
import time
from contextlib import suppress

from actp.agents.launch import base_environment
from actp.client.admin import Admin, NoServer
from actp.client.starting import NOT_STARTED, start_process
from actp.config.home import settings_path, stamp
from actp.config.last_run import load_despite_mistakes
from actp.config.reading import Document
from actp.config.schema import ServerSettings, Settings
from actp.config.settings import parse_settings
from actp.desktop.jobs import Jobs, Lookups, Poll
from actp.desktop.state import State, Status
from actp.errors import ActpError

SYSTEM_FRESH_SECONDS = 300  # for the login shell's environment
PATIENCE_SECONDS = 3.0  # for the server's status; after that it is shown as not answering


class Machine:
    def __init__(self, config: str | None) -> None:
        self.path = settings_path(config)
        self.jobs = Jobs()
        self.ssh_setups = Jobs()  # by host
        self.lookups = Lookups()
        self._failed_start: tuple[list[int], str] = ([], "")  # the settings' stamp, and the reason
        self._started: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()
        self._status = Poll(self.status, PATIENCE_SECONDS)

    def state(self) -> State:
        """Raises nothing, and returns soon even if the server is frozen."""
        mistake = ""
        try:
            settings = self.settings()
        except ActpError as error:
            mistake = str(error)
            try:
                settings = self.settings_despite_mistakes()
            except ActpError:
                return State(Settings(path=self.path), mistake)
        try:
            return State(settings, mistake, self._status.result())
        except (TimeoutError, ActpError):
            return State(settings, mistake, silent=True)

    @property
    def config(self) -> str | None:
        """What a command needs as `--config`."""
        return None if self.path == settings_path() else self.path

    def settings(self) -> Settings:
        return parse_settings(Document(self.path))

    def settings_despite_mistakes(self) -> Settings:
        """Enough to reach the server and its tokens."""
        try:
            return self.settings()
        except ActpError:
            settings, _ = load_despite_mistakes(self.path)
            return settings

    def server(self) -> ServerSettings:
        return self.settings().require_server()

    def admin(self) -> Admin:
        return Admin(self.settings_despite_mistakes())

    def status(self) -> Status | None:
        """None if no server runs. The server reads any change to its files before it answers."""
        asked_at = time.monotonic()
        try:
            return self.admin().status()
        except NoServer:
            if time.monotonic() - asked_at > PATIENCE_SECONDS:
                raise ActpError("the server runs, but does not answer") from None
            return None

    @property
    def started_the_server(self) -> bool:
        return self._started is not None and self._started.poll() is None

    @property
    def starting(self) -> bool:
        return self._starting.locked()

    @property
    def start_error(self) -> str:
        """Why the last start failed, unless the settings have changed since."""
        stamp_then, reason = self._failed_start
        return reason if stamp_then == stamp(self.path) else ""

    def start(self) -> None:
        """Start the server in a process of its own, unless it runs, and wait until it serves."""
        with self._starting:
            try:
                self._failed_start = ([], "")
                if not self.status():
                    self._started = start_process(self.settings())
            except (ActpError, OSError) as error:
                reason = f"The server did not start: {str(error).removeprefix(NOT_STARTED)}"
                self._failed_start = (stamp(self.path), reason)
                raise ActpError(reason) from None

    def environment(self) -> dict[str, str]:
        """What agents get. An app started from the desktop has a much shorter PATH itself."""
        server = self._server_or_default()
        key = ("env", server.tunnel.token_env)  # the environment leaves that variable out
        found = self.lookups.get(key, lambda: base_environment(server), SYSTEM_FRESH_SECONDS)
        return found.result()

    def _server_or_default(self) -> ServerSettings:
        with suppress(ActpError):
            return self.server()
        return ServerSettings()

    def search_path(self) -> str:
        return self.environment()["PATH"]

    def check_agents(self) -> None:
        """Have the server probe its agents again, as it does when its settings file is touched."""
        os.utime(self.path)


def shortened(path: str) -> str:
    """Abbreviate the user's home folder as `~`."""
    home = os.path.expanduser("~").rstrip(os.sep)
    if home and (path + os.sep).startswith(home + os.sep):
        return "~" + path.removeprefix(home)
    return path
