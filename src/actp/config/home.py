"""Where actp keeps its files. The bridge imports this as it starts, so it stays light."""

import os
import sys


def home() -> str:
    if moved := os.environ.get("ACTP_HOME"):
        return absolute(moved)
    return default_home()


def home_environment() -> dict[str, str]:
    """What an actp that an editor starts needs, to find this home."""
    return {"ACTP_HOME": home()} if os.environ.get("ACTP_HOME") else {}


def default_home() -> str:
    if sys.platform == "win32" and (app_data := os.environ.get("APPDATA")):
        return os.path.join(app_data, "actp")
    return absolute("~/.actp")


def in_home(*parts: str) -> str:
    return os.path.join(home(), *parts)


def settings_path(given: str | None = None) -> str:
    """The file that `--config` names, or the default one."""
    return absolute(given) if given else in_home("actp.yaml")


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def stamp(path: str) -> list[int]:
    """A fingerprint that changes whenever the file does. Empty if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
