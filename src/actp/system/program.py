"""This program as the system sees it: how to start it, and its place on the PATH."""

import os
import subprocess
import sys
import sysconfig
from collections.abc import Sequence

from actp.config.screen import has_screen
from actp.config.writing import write_private
from actp.errors import ActpError
from actp.system.commands import which

CLICK_OPENS_TRAY_MENU = sys.platform == "darwin"  # elsewhere it takes the other button
_SUFFIX = ".exe" if sys.platform == "win32" else ""
_COMMAND_FOLDERS = (
    ("~/AppData/Local/Microsoft/WindowsApps",)
    if sys.platform == "win32"
    else ("~/.local/bin", "~/bin", "/opt/homebrew/bin", "/usr/local/bin")
)


def own_command() -> list[str]:
    """What starts this actp from anywhere. An app on the desktop does not have the shell's PATH."""
    name = f"actp{_SUFFIX}"
    for path in (sys.argv[0], os.path.join(sysconfig.get_path("scripts"), name)):
        if os.path.basename(path) == name and os.path.isfile(path):
            return [os.path.abspath(path)]
    # With -P, files in the current folder cannot stand in for our modules.
    return [sys.executable, "-P", "-m", "actp"]


def windowless_python() -> str:
    """On Windows, the variant of `sys.executable` that opens no console."""
    name = "actp-tray.exe" if getattr(sys, "frozen", False) else "pythonw.exe"
    return os.path.join(os.path.dirname(sys.executable), name)


def installed_command(search_path: str) -> str:
    """The `actp` that a terminal finds, if it is this one."""
    found = which("actp", path=search_path) or ""
    if found.lower().endswith(".cmd"):
        with open(found, "rb") as file:
            return found if file.read() == _batch_file() else ""
    return found if found and os.path.samefile(found, own_command()[0]) else ""


def install_command(search_path: str) -> str:
    """Make `actp` a command. Gives its path, whose folder may still have to be put on the PATH."""
    folders = [os.path.normpath(os.path.expanduser(folder)) for folder in _COMMAND_FOLDERS]
    listed = [os.path.normpath(folder) for folder in search_path.split(os.pathsep)]
    default = folders[0]  # which is made if it is missing
    writable = [folder for folder in folders if folder == default or os.access(folder, os.W_OK)]
    chosen = next((folder for folder in writable if folder in listed), default)
    path = os.path.join(chosen, "actp.cmd" if _SUFFIX else "actp")
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if sys.platform == "win32":
            write_private(path, _batch_file())
            return path
        if len(command := own_command()) > 1:
            raise ActpError("this copy has no `actp` script to link to; install it with pip")
        target = os.path.realpath(command[0])
        if os.path.realpath(path) == target:  # as after `pip install --user`
            return path
        if os.path.islink(path):
            os.unlink(path)
        os.symlink(target, path)
    except FileExistsError:
        raise ActpError(f"there is already a program at {path}. Remove it first.") from None
    except OSError as error:
        raise ActpError(f"cannot write {path}: {error.strerror}") from None
    return path


def _batch_file() -> bytes:
    line = " ".join(f'"{word}"' for word in own_command()).replace("%", "%%")
    return f"@{line} %*\r\n".encode("oem" if sys.platform == "win32" else "utf-8")


def qt_arguments() -> list[str]:
    """Qt aborts if none of its platforms loads, as where a library of X is missing."""
    if sys.platform != "linux":
        return []
    usual = "xcb;wayland" if os.environ.get("DISPLAY") else "wayland"
    return ["-platform", f"{os.environ.get('QT_QPA_PLATFORM') or usual};offscreen"]


def open_browser(url: str) -> None:
    """Does not wait for it. With no screen, a text browser would only use up a one-time link."""
    import threading
    import webbrowser

    if has_screen() or os.environ.get("BROWSER"):
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()


def start_in_background(
    args: list[str], log: str, actp: Sequence[str] = ()
) -> "subprocess.Popen[bytes]":
    """Start `actp ARGS` so that it outlives us. `actp` replaces this program. Raises OSError."""
    # On Windows a hidden console, not none: its children would each open a window.
    with open(log, "ab") as output:
        return subprocess.Popen(
            [*(actp or own_command()), *args],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
