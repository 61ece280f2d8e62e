"""Lists a workspace's folders, at the cost of one `stat` for each that has not changed."""

import os
import time
from contextlib import suppress
from typing import NamedTuple

from actp.config.catalog import PROJECT_SETTINGS

MAX_REMEMBERED = 100_000
SETTLED_SECONDS = 2.0  # a second change within a file system's tick would leave the same time

NOTABLE = {".git", "head", "objects", "refs", "worktrees", "commondir"}
NOTABLE |= {name.partition("/")[0] for name in PROJECT_SETTINGS}


class Listing(NamedTuple):
    version: tuple[int, int]  # its inode and time of change, which no agent can set
    names: tuple[str, ...]  # those that matter to Git or to an agent, in lower case
    folders: tuple[str, ...]  # the paths of those in it, without links


_remembered: dict[str, Listing] = {}


def remember_all(workspace: str) -> None:
    """Lists every folder in it, as far as they can be remembered."""
    pending = [workspace]
    while pending and len(_remembered) < MAX_REMEMBERED:
        with suppress(OSError):
            pending += list_folder(pending.pop()).folders


def list_folder(folder: str) -> Listing:
    """Raises OSError."""
    found = os.lstat(folder)
    version = (found.st_ino, found.st_ctime_ns)
    if (known := _remembered.get(folder)) and known.version == version:
        return known
    settled = time.time() - found.st_ctime > SETTLED_SECONDS
    entries = list(os.scandir(folder))
    names = NOTABLE.intersection([entry.name.lower() for entry in entries])
    folders = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    listing = Listing(version, tuple(names), tuple(folders))
    if settled and (known or len(_remembered) < MAX_REMEMBERED):
        _remembered[folder] = listing
    return listing
