"""Editors' own JSON settings: where they are, and adding to them."""

import os
import stat
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from actp.config import jsonc
from actp.config.home import absolute
from actp.config.writing import write_private
from actp.errors import ActpError

NEW_FILE_MODE = 0o600


def zed_settings() -> str:
    if sys.platform == "win32":
        return os.path.join(os.environ.get("APPDATA", ""), "Zed", "settings.json")
    moved = os.environ.get("FLATPAK_XDG_CONFIG_HOME") or os.environ.get("XDG_CONFIG_HOME", "")
    is_moved = sys.platform != "darwin" and os.path.isabs(moved)
    return os.path.join(moved if is_moved else absolute("~/.config"), "zed", "settings.json")


def add_settings(path: str, settings: Mapping[str, Any]) -> bool:
    """Whether the file had to change. On ActpError it is as it was."""
    before, status = _read(path)
    try:
        after = jsonc.merged(before, settings)
    except jsonc.Mistake as mistake:
        raise ActpError(
            f"{path}:{mistake.line}: {mistake}. Nothing was changed; correct it and try again."
        ) from None
    if after == before:
        return False
    if status and not (status.st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise ActpError(f"{path} is read-only. Leave out --write, and add the entry yourself.")
    mode = stat.S_IMODE(status.st_mode) if status else NEW_FILE_MODE
    write_private(path, after, mode=mode)
    if status and sys.platform != "win32":
        with suppress(OSError):  # under sudo, the file would become root's
            os.chown(path, status.st_uid, status.st_gid)
    return True


def _read(path: str) -> tuple[str, os.stat_result | None]:
    """The text has the file's own line ends and byte order mark."""
    try:
        with open(path, encoding="utf-8", newline="") as file:
            return file.read(), os.fstat(file.fileno())
    except FileNotFoundError:
        return "", None
    except OSError as error:
        raise ActpError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ActpError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
