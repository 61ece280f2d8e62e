"""On the host: starts, upgrades and stops the server that `actp up` set up."""

import os
import signal
import subprocess
import time
from contextlib import suppress

from actp.client import starting
from actp.client.admin import CHANGE_TIMEOUT_SECONDS, POLL_SECONDS, Admin
from actp.config import last_run
from actp.config.schema import Settings
from actp.config.settings import load_settings
from actp.errors import ActpError, final_error
from actp.hosts.layout import in_programs
from actp.system.pids import is_running


def start_on_demand() -> str:
    """For a connection, as after a reboot. Returns the server's socket. Raises ActpError."""
    settings = load_settings()
    if os.path.exists(in_programs("down")) and not starting.find_server(settings):
        raise ActpError("its server was stopped with `actp down`. `actp up` starts it again.")
    starting.ensure_running(settings)
    return _link_socket(settings)


def bring_up(settings: Settings, build: str) -> tuple[str, Admin]:
    """Puts the actp in the folder `build` in use, and has a server run. Running turns go on.

    Returns what was done: "started", "upgraded", "running", or "kept" for a server of another
    install. On ActpError the actp that was in use still is.
    """
    with starting.sole_starter(settings):
        running = starting.find_server(settings)
        outcome = _plan(settings, running, build)
        earlier = os.path.realpath(in_programs("current"))
        if earlier != build or outcome == "upgraded":
            _check(build)
        link(os.path.basename(build), in_programs("current"))
        if running is None or outcome == "upgraded":
            running = _replace(settings, running, build, earlier)
        with suppress(FileNotFoundError):
            os.unlink(in_programs("down"))
        _link_socket(settings)
    return outcome, running


def take_down(settings: Settings) -> bool:
    """False if no server was running."""
    with starting.sole_starter(settings):
        open(in_programs("down"), "wb").close()
        if running := starting.find_server(settings):
            running.stop()
    return running is not None


def link(target: str, path: str) -> None:
    """Makes or replaces a symbolic link in one step."""
    temporary = f"{path}.{os.getpid()}"
    os.symlink(target, temporary)
    os.replace(temporary, path)


def _plan(settings: Settings, running: Admin | None, build: str) -> str:
    if running is None:
        return "started"
    # Not from its command line, which on macOS names the system's Python.app.
    run = last_run.load(settings.path)
    its_build = os.path.realpath(os.path.dirname(os.path.dirname(run.python))) if run else ""
    if its_build == build:
        return "running"
    is_ours = os.path.dirname(its_build) == os.path.dirname(build)
    takes_ssh = os.path.exists(settings.require_server().socket)
    return "kept" if takes_ssh and not is_ours else "upgraded"


def _check(build: str) -> None:
    """Imports the whole server, and tries the settings and the journal's version with it."""
    argv = [_command(build), "serve", "--check"]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        raise ActpError(f"this actp could not serve there: {final_error(done.stderr)}")


def _replace(settings: Settings, running: Admin | None, build: str, earlier: str) -> Admin:
    if running:
        _ask_to_leave(running.pid)
    try:
        return starting.start_detached(settings, [_command(build)])
    except ActpError:
        if earlier != build and os.path.exists(_command(earlier)):
            link(os.path.basename(earlier), in_programs("current"))
            with suppress(ActpError):
                starting.start_detached(settings, [_command(earlier)])
        raise


def _ask_to_leave(pid: int) -> None:
    """On SIGTERM a server leaves its agents running for the next one."""
    os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + CHANGE_TIMEOUT_SECONDS
    while is_running(pid):
        if time.monotonic() > deadline:
            raise ActpError(f"the old server (process {pid}) does not end. Its log may say why.")
        time.sleep(POLL_SECONDS)


def _command(build: str) -> str:
    return os.path.join(build, "bin", "actp")


def _link_socket(settings: Settings) -> str:
    path = settings.require_server().socket
    if not os.path.exists(path):
        raise ActpError("the server that runs there takes no ssh clients. `actp up` upgrades it.")
    link(path, in_programs("socket"))
    return path
