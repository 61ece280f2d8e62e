"""Whether this system ends a user's processes when they log out, as systemd can be set to."""

import os
import subprocess
import sys

TIMEOUT_SECONDS = 5
_SCOPE = ["systemd-run", "--user", "--scope", "--quiet", "--collect", "--"]


def escape() -> list[str]:
    """What to put before a command so that it leaves the login's session, if it must and can."""
    return _SCOPE if _ends_processes() and _can_escape() else []


def warning() -> str:
    """Why a server that is started now would not survive logging out; or ""."""
    if not _ends_processes() or _can_escape():
        return ""
    return (
        "This system ends a user's processes when they log out (KillUserProcesses), so running "
        "turns will end then too. To prevent that, run `loginctl enable-linger` on it, then stop "
        "the server and start it again."
    )


def _ends_processes() -> bool:
    # With no session named, loginctl shows the manager's own settings.
    return sys.platform == "linux" and _is_set("KillUserProcesses", "show-session")


def _can_escape() -> bool:
    """Only a lingering user's service manager outlasts their last session."""
    lingers = sys.platform == "linux" and _is_set("Linger", "show-user", str(os.getuid()))
    return lingers and _output(*_SCOPE, "true") is not None


def _is_set(name: str, *query: str) -> bool:
    return _output("loginctl", *query, f"--property={name}") == f"{name}=yes"


def _output(*argv: str) -> str | None:
    """None if the command fails."""
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
