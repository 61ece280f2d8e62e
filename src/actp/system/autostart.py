"""Start the tray at login: an XDG autostart entry, a launchd agent or a Windows Run entry.

Unlike the service, this belongs to the graphical session, and takes effect at the next login.
"""

import os
import plistlib
import re
import sys
from pathlib import Path

from actp.config.home import home, in_home
from actp.config.writing import write_private
from actp.errors import ActpError
from actp.system import service
from actp.system.program import own_command

LABEL = "dev.actp.tray"


def path() -> Path:
    if sys.platform == "darwin":
        return Path.home() / f"Library/LaunchAgents/{LABEL}.plist"
    if sys.platform == "win32":
        return Path(in_home("tray.pyw"))
    base = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(base, "autostart/actp.desktop")


def is_enabled() -> bool:
    return path().exists()


def set_enabled(on: bool, config: str) -> None:
    """Raises ActpError."""
    if sys.platform == "win32" and on != is_enabled():
        service.set_run_entry("actp-tray", str(path()) if on else None)
    if on:
        argv = [*own_command(), "tray", "--no-open", "--config", config]
        write_private(str(path()), _definition(argv, {"ACTP_HOME": home()}))
        return
    try:
        path().unlink(missing_ok=True)
    except OSError as error:
        raise ActpError(f"cannot remove {path()}: {error.strerror}") from None


def _definition(argv: list[str], env: dict[str, str]) -> str:
    if sys.platform == "win32":
        return service.logon_script(argv, env, os.devnull)
    if sys.platform == "darwin":
        return plistlib.dumps(service.launchd_job(LABEL, argv, env)).decode()
    words = ["env", *(f"{name}={value}" for name, value in env.items()), *argv]
    command = " ".join(map(_desktop_word, words))
    return f"[Desktop Entry]\nType=Application\nName=actp\nExec={command}\nTerminal=false\n"


def _desktop_word(text: str) -> str:
    """Quoted as an argument of Exec, then escaped as a value of a desktop entry."""
    quoted = re.sub(r'["`$\\]', r"\\\g<0>", text).replace("%", "%%")
    return '"{}"'.format(quoted.replace("\\", "\\\\").replace("\n", "\\n"))
