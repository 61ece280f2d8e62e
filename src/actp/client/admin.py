"""Reaches the server on this machine through its admin API, which `server.json` describes."""

import json
import os
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from actp.client import api
from actp.client.target import Target
from actp.config.schema import Settings
from actp.errors import ActpError, Refused
from actp.system.pids import is_running

CHANGE_TIMEOUT_SECONDS = 60  # for a stop or a restart; stopping an agent may take several seconds
POLL_SECONDS = 0.02
_START_IT = "Start it with `actp serve`."


class NoServer(ActpError):
    """No server runs from these settings."""


class Admin:
    """The running server. Making one raises NoServer if there is none."""

    def __init__(self, settings: Settings) -> None:
        if settings.server is None:
            raise NoServer("no server is set up on this machine. Run `actp init` to set one up.")
        self._path = os.path.join(settings.server.state_dir, "server.json")
        self._locate()

    def status(self) -> dict[str, Any]:
        return dict(json.loads(self._request("GET", "/status")))

    def end_link(self, link_id: str) -> None:
        self._request("POST", f"/links/{quote(link_id, safe='')}/end")

    def stop(self) -> None:
        """Stop the server and its agents, and wait until it has gone."""
        self._request("POST", "/stop")
        self._wait("stop", lambda: not is_running(self.pid))

    def restart(self) -> None:
        """Restart the server, keeping its agents, and wait until it serves again."""
        before = self._started_at
        self._request("POST", "/restart")

        def is_back() -> bool:
            try:
                self._locate()
            except NoServer:
                if not is_running(self.pid):
                    raise ActpError(
                        "the server stopped and did not start again. Run `actp serve` to see why."
                    ) from None
            return self._started_at != before

        self._wait("restart", is_back)

    def _locate(self) -> None:
        try:
            with open(self._path, "rb") as file:
                info = json.load(file)
            pid, started_at = int(info["pid"]), float(info["startedAt"])
            target = Target(name="the server", url=info["adminUrl"], token=info["secret"])
        except FileNotFoundError:
            raise NoServer(f"no server is running on this machine. {_START_IT}") from None
        except OSError as error:
            raise ActpError(f"cannot read {self._path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError):
            raise NoServer(
                f"{self._path} is damaged. Starting the server writes it anew."
            ) from None
        if not is_running(pid):
            raise NoServer(f"no server is running: process {pid} ended abruptly. {_START_IT}")
        self.pid, self._started_at, self.target = pid, started_at, target

    def _request(self, method: str, path: str) -> bytes:
        try:
            return api.request(self.target, method, path)
        except ActpError as error:
            if isinstance(error, Refused) and error.status != 401:
                raise
            raise NoServer(
                f"no server answers as {self._path} says (process {self.pid}). "
                f"If it is not just starting or stopping, the file is stale. {_START_IT}"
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
