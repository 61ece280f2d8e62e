"""Finds a program by its name."""

import os
import sys

_WINDOWS_SUFFIXES = ".COM;.EXE;.BAT;.CMD"


def which(name: str, path: str | None = None) -> str | None:
    """As `shutil.which`, but on Windows it does not look in the current folder first.

    That folder may be a project, in which an agent can write a `git.exe`.
    """
    if sys.platform != "win32":
        import shutil

        return shutil.which(name, path=path)
    suffixes = os.environ.get("PATHEXT", _WINDOWS_SUFFIXES).lower().split(";")
    has_suffix = os.path.splitext(name)[1].lower() in filter(None, suffixes)
    names = [name] if has_suffix else [name + suffix for suffix in suffixes if suffix]
    if not os.path.dirname(name):
        listed = (os.environ.get("PATH", "") if path is None else path).replace('"', "")
        folders = filter(os.path.isabs, listed.split(os.pathsep))
        names = [os.path.join(folder, each) for folder in folders for each in names]
    return next(filter(os.path.isfile, names), None)


def program(name: str) -> str:
    """The first word of a command that runs `name` from the PATH. Raises FileNotFoundError."""
    if sys.platform != "win32":
        return name
    if found := which(f"{name}.exe"):
        return found
    raise FileNotFoundError(f"there is no {name} on the PATH")
