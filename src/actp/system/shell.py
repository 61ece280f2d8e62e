"""The user's shell: the environment that it sets up at login, and how to quote for it."""

import itertools
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress

INTERACTIVE_TIMEOUT_SECONDS = 8
LOGIN_TIMEOUT_SECONDS = 5
_MARK = "actp-environment-follows"
_PRINT = f"echo {_MARK}; /usr/bin/env -0"
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def login_environment(own: dict[str, str]) -> dict[str, str]:
    """What a terminal's shell makes of the environment `own`; on Windows or failure, `own`."""
    if sys.platform == "win32":
        return dict(own)
    import logging  # imported late, since most commands need only `command_line`

    log = logging.getLogger(__name__)
    shell = own.get("SHELL") or "/bin/sh"
    env = _listing(_interactive(shell), own, INTERACTIVE_TIMEOUT_SECONDS)
    if not env:  # its file may wait for a person, or become another program
        log.warning("agents miss what only an interactive %s sets: it failed or hung", shell)
        env = _listing([shell, "-l", "-c", _PRINT], own, LOGIN_TIMEOUT_SECONDS)
    if not env:
        log.warning("agents get actp's own environment, as `%s -l` failed or hung", shell)
        return dict(own)
    return env | {"PATH": _merge_paths(own.get("PATH", ""), env.get("PATH", ""))}


def _interactive(shell: str) -> list[str]:
    if os.path.basename(shell) == "bash":  # as a login shell, it does not read .bashrc by itself
        return [shell, "-l", "-c", f"exec {shlex.join([shell, '-i', '-c', _PRINT])}"]
    return [shell, "-l", "-i", "-c", _PRINT]


def _listing(argv: list[str], env: dict[str, str], timeout: float) -> dict[str, str]:
    """The variables that the shell prints; none if it fails."""
    if sys.platform == "win32":
        return {}
    import signal
    import subprocess
    import tempfile

    # A file, not a pipe: a profile may start a program that would hold a pipe open.
    with suppress(OSError), tempfile.TemporaryFile() as output:
        shell = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            shell.wait(timeout)
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
            return {}
        output.seek(0)
        # Before the mark and after the last NUL is the profile's own output, such as a greeting.
        entries = os.fsdecode(output.read()).partition(f"{_MARK}\n")[2].split("\0")[:-1]
        pairs = (entry.partition("=") for entry in entries)
        return {name: value for name, equals, value in pairs if name and equals}
    return {}


def _merge_paths(own: str, login: str) -> str:
    # A system's profile may reset PATH or put its own folders first. What the user had ahead of
    # those, such as a newer Node, must stay ahead, or agents that run in their terminal fail here.
    ahead = itertools.takewhile(lambda folder: folder not in _SYSTEM_FOLDERS, own.split(":"))
    return ":".join([*ahead, login, own])


def command_line(argv: Sequence[str]) -> str:
    """A command as a person would type it on this system."""
    if sys.platform == "win32":
        from subprocess import list2cmdline

        return list2cmdline(argv)
    return shlex.join(argv)
