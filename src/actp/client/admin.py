"""Reaches the server on this machine through its admin API, which `server.json` describes."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from actp.client import api
from actp.client.target import target_of
from actp.config import last_run
from actp.config.harnesses import CATALOG_VARIABLE
from actp.config.home import in_home
from actp.config.schema import Settings
from actp.config.sharing import when_free
from actp.errors import ActpError, Refused, final_error
from actp.system.pids import is_running

CHANGE_TIMEOUT_SECONDS = 60  # for a stop or a restart; stopping an agent may take several seconds
POLL_SECONDS = 0.02
_NOT_RESTARTED = "the server was left running, because a new one could not start"


class NoServer(ActpError):
    """No server runs from these settings."""


def _how_to_start() -> str:
    if os.path.islink(in_home("programs", "current")):  # `actp up` has set this machine up
        return "Start it with `actp up`, from the machine that you ssh from."
    return "Start it with `actp serve`."


class Admin:
    """The running server. Making one raises NoServer if there is none."""

    def __init__(self, settings: Settings) -> None:
        if settings.server is None:
            raise NoServer(
                "no server is set up on this machine. Run `actp init` to set one up. For a host "
                "that `actp up` set up, use `actp on NAME COMMAND`."
            )
        self._settings_path = settings.path
        try:
            self._locate(settings.server.state_dir)
        except NoServer:
            run = last_run.load(settings.path)
            if run is None or run.state_dir == settings.server.state_dir:
                raise
            self._locate(run.state_dir)  # state_dir was changed after the server started

    @classmethod
    def find(cls, config: str | None) -> "Admin":
        """The server of that settings file, even if the file now has a mistake."""
        settings, mistake = last_run.load_despite_mistakes(config)
        try:
            return cls(settings)
        except NoServer as error:
            raise NoServer(f"{error} But first: {mistake}" if mistake else error) from None

    def status(self) -> dict[str, Any]:
        return dict(json.loads(self._request("GET", "/status")))

    def end_link(self, link_id: str) -> None:
        self._request("POST", f"/links/{quote(link_id, safe='')}/end")

    def stop(self) -> None:
        """Stop the server and its agents, and wait until it has gone."""
        self._request("POST", "/stop")
        self._wait("stop", lambda: not is_running(self.pid))

    def restart(self) -> None:
        """Restart the server, keeping its agents, and wait until it serves again.

        If a new server could not start, this raises ActpError and the running one serves on.
        """
        self.check_restart()
        before = self.started_at
        last_run.forget_failure(self._settings_path)
        self._request("POST", "/restart")

        def is_back() -> bool:
            try:
                self._locate(self.state_dir)
            except NoServer:
                # Where there is no exec, the new server is another process.
                ended = sys.platform != "win32" and not is_running(self.pid)
                reason = last_run.failure(self._settings_path)
                if reason or ended:
                    reason = reason or "run `actp serve` to see why."
                    raise ActpError(
                        f"the server stopped and did not start again: {reason}"
                    ) from None
            return self.started_at != before

        self._wait("restart", is_back)

    def check_restart(self) -> None:
        """Raises ActpError, with the reason, if a new server could not replace this one."""
        import subprocess

        # The check runs as the new server would: the code now installed, and the same catalog.
        run = last_run.load(self._settings_path)
        python = run.python if run else sys.executable
        env = os.environ | ({CATALOG_VARIABLE: run.catalog} if run else {})
        argv = [python, "-P", "-m", "actp", "serve", "--check", "--config", self._settings_path]
        try:
            done = subprocess.run(
                argv, env=env, capture_output=True, timeout=CHANGE_TIMEOUT_SECONDS, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ActpError(f"{_NOT_RESTARTED}: {error}") from None
        if done.returncode:
            raise ActpError(f"{_NOT_RESTARTED}: {final_error(done.stderr)}")

    def _locate(self, state_dir: str) -> None:
        self.state_dir = state_dir
        self._path = os.path.join(state_dir, "server.json")
        try:
            with open(when_free(os.open, self._path, os.O_RDONLY), "rb") as file:
                info = json.load(file)
            pid = int(info["pid"])
            started_at = float(info["startedAt"])
            url = str(info["url"])
            target = target_of("the server", str(info["adminUrl"]), info["secret"])
        except FileNotFoundError:
            raise NoServer(f"no server is running on this machine. {_how_to_start()}") from None
        except OSError as error:
            raise ActpError(f"cannot read {self._path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError):
            raise NoServer(
                f"{self._path} is damaged. Starting the server writes it anew."
            ) from None
        if not is_running(pid):
            raise NoServer(f"no server is running: process {pid} ended abruptly. {_how_to_start()}")
        self.pid = pid
        self.started_at = started_at
        self.url = url
        self.target = target

    def _request(self, method: str, path: str) -> bytes:
        try:
            return api.request(self.target, method, path)
        except ActpError as error:
            if isinstance(error, Refused) and error.status != 401:
                raise
            raise NoServer(
                f"no server answers as {self._path} says (process {self.pid}). "
                f"If it is not just starting or stopping, the file is stale. {_how_to_start()}"
            ) from None

    def _wait(self, change: str, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + CHANGE_TIMEOUT_SECONDS
        while not done():
            if time.monotonic() > deadline:
                raise ActpError(
                    f"the server (process {self.pid}) did not {change} within "
                    f"{CHANGE_TIMEOUT_SECONDS} s. Its log may say why."
                )
            time.sleep(POLL_SECONDS)
