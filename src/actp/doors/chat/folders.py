"""Folders as the page names them: a workspace, then the way down from it."""

import os
from functools import partial
from pathlib import Path, PureWindowsPath

from actp.config.tokens import Token
from actp.doors.placeholders import is_placeholder
from actp.errors import Refused
from actp.server.context import Context
from actp.system.background import off_loop
from actp.wire.jsontext import Json

LISTED_FOLDERS = 500


async def workspaces_of(server: Context, token: Token, wanted: str) -> dict[str, str]:
    """The real path of each, by name, once the `wanted` one is there. Raises Refused."""
    paths = server.rules.workspaces_of(token)
    if token.own_copy and (path := paths.get(wanted)):
        found = await off_loop(partial(server.own_copies.look_up, token.name, [path]))
        if problem := found[path].problem:
            raise Refused(409, "no_copy", f"{problem[0].upper()}{problem[1:]}.")
    return paths


def name_of(server: Context, workspaces: dict[str, str], cwd: str) -> str:
    """A copy is named after the folder that it was made from, such as `shop/src on laptop`."""
    copy = server.copies.holding(cwd)
    if not copy or copy in workspaces.values():
        return _short_name(workspaces, cwd)
    below = Path(cwd).relative_to(copy).parts
    about = server.copies.about(copy)
    if not (about and about.origin):
        return "/".join([os.path.basename(copy), *below])
    if os.path.isabs(about.origin):
        return _short_name(workspaces, os.path.join(about.origin, *below))
    host, _, root = about.origin.partition(":")
    return "/".join([PureWindowsPath(root).name, *below]) + f" on {host}"  # it takes either slash


def _short_name(workspaces: dict[str, str], cwd: str) -> str:
    """Such as `website/src`, counted from the nearest workspace."""
    folder = Path(cwd)
    holders = [name for name, path in workspaces.items() if folder.is_relative_to(path)]
    if not holders:
        return folder.name
    nearest = max(holders, key=lambda name: len(workspaces[name]))
    return "/".join([nearest, *folder.relative_to(workspaces[nearest]).parts])


def find(workspaces: dict[str, str], workspace: str, inside: str) -> Path:
    """The real path. Reads the disk. Raises Refused."""
    if workspace not in workspaces:
        raise Refused(404, "unknown_folder", "This device may not use that workspace.")
    root = workspaces[workspace]
    try:
        folder = Path(os.path.realpath(os.path.join(root, inside.lstrip("/"))))
    except ValueError:
        raise Refused(404, "unknown_folder", "That is not a folder's name.") from None
    if not folder.is_relative_to(root):
        raise Refused(404, "unknown_folder", "That folder leads out of the workspace.")
    if not os.path.isdir(folder):
        raise Refused(404, "unknown_folder", "That folder is no longer there. Choose another.")
    return folder


def listing(workspaces: dict[str, str], workspace: str, inside: str) -> Json:
    """The folders in one, hidden ones last. Reads the disk. Raises Refused."""
    folder = find(workspaces, workspace, inside)
    try:
        with os.scandir(folder) as entries:
            names = [each.name for each in entries if _can_enter(each, workspaces[workspace])]
    except OSError as error:
        message = f"That folder cannot be read: {error.strerror}."
        raise Refused(403, "unreadable_folder", message) from None
    names.sort(key=lambda name: (name.startswith("."), name.casefold()))
    return {"folders": names[:LISTED_FOLDERS], "more": max(0, len(names) - LISTED_FOLDERS)}


def _can_enter(entry: os.DirEntry[str], root: str) -> bool:
    if entry.name == ".git" or not entry.name.isprintable() or not os.path.isdir(entry):
        return False
    if entry.is_symlink():
        return Path(os.path.realpath(entry)).is_relative_to(root)
    return not is_placeholder(entry.path)
