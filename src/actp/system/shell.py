"""The user's shell: the environment that it sets up at login, and how to quote for it."""

import itertools
import os
import shlex
import sys
from collections.abc import Sequence

LOGIN_TIMEOUT_SECONDS = 5
_MARK = "actp-environment-follows"
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def login_environment(own: dict[str, str]) -> dict[str, str]:
    """What a login shell makes of the environment `own`; on Windows or failure, `own` itself."""
    if sys.platform == "win32":
        return dict(own)
    import logging  # imported late, since most commands need only `command_line`
    import subprocess
    import tempfile

    shell = own.get("SHELL") or "/bin/sh"
    try:
        # A file, not a pipe: a profile may start a program that would hold a pipe open.
        with tempfile.TemporaryFile() as output:
            subprocess.run(
                [shell, "-l", "-c", f"echo {_MARK}; env -0"],
                env=own,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                timeout=LOGIN_TIMEOUT_SECONDS,
                check=True,
            )
            output.seek(0)
            # What comes before the mark is the profile's own output, such as a greeting.
            listing = os.fsdecode(output.read()).partition(f"{_MARK}\n")[2]
    except (OSError, subprocess.SubprocessError) as error:
        log = logging.getLogger(__name__)
        log.warning("agents get actp's own environment, as the login shell failed: %s", error)
        return dict(own)
    pairs = (entry.partition("=") for entry in listing.split("\0"))
    env = {name: value for name, equals, value in pairs if name and equals} or dict(own)
    return env | {"PATH": _merge_paths(own.get("PATH", ""), env.get("PATH", ""))}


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
