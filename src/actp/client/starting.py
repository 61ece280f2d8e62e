"""Starts the server on this machine, in a process that outlives its terminal and its login."""

import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from actp.client.admin import Admin, NoServer
from actp.config.schema import Settings
from actp.config.writing import locked, make_private_folder
from actp.errors import ActpError, final_error
from actp.system import logout, program

START_SECONDS = 60
RESTART_SECONDS = 10  # for a server that restarts itself to come back
POLL_SECONDS = 0.02
NOT_STARTED = "the server did not start: "


def find_server(settings: Settings) -> Admin | None:
    """Only one that answers: after a reboot, its process id may be another program's."""
    try:
        admin = Admin(settings)
        admin.status()
    except NoServer:
        return None
    return admin


@contextmanager
def sole_starter(settings: Settings) -> Iterator[None]:
    """Others that would start this server wait until the block has ended."""
    with locked(os.path.join(settings.require_server().state_dir, "start")):
        yield


def ensure_running(settings: Settings) -> Admin:
    """The server, which is started unless it runs. Raises ActpError."""
    with sole_starter(settings):
        while not (admin := find_server(settings)) and _is_restarting(settings):
            time.sleep(POLL_SECONDS)
        return admin or start_detached(settings)


def start_detached(settings: Settings, actp: Sequence[str] = ()) -> Admin:
    """Starts the server with this actp, or that one, and waits for it. Raises ActpError."""
    start_process(settings, actp)
    return Admin(settings)


def start_process(settings: Settings, actp: Sequence[str] = ()) -> subprocess.Popen[bytes]:
    """As `start_detached`, for a caller that outlives the start and watches the process."""
    log = log_path(settings)
    make_private_folder(str(log.parent))
    command = [*logout.escape(), *(actp or program.own_command())]
    process = program.start_in_background(["serve", "--config", settings.path], str(log), command)
    deadline = time.monotonic() + START_SECONDS
    while not find_server(settings):
        if process.poll() is not None:
            raise ActpError(NOT_STARTED + final_error(log.read_bytes()))
        if time.monotonic() > deadline:
            raise ActpError(f"the server has not answered in {START_SECONDS} s. Its log is {log}.")
        time.sleep(POLL_SECONDS)
    return process


def log_path(settings: Settings) -> Path:
    return Path(settings.require_server().log_dir, "actp.log")


def _is_restarting(settings: Settings) -> bool:
    with suppress(OSError):
        since = os.path.getmtime(settings.require_server().restart_note)
        return 0 <= time.time() - since < RESTART_SECONDS
    return False
