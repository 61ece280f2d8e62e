"""Folder pickers leave out what a running sandbox has put into a workspace."""

import os

from actp.system.placeholders import is_ours


def is_placeholder(path: str) -> bool:
    """One that the user has put files in is theirs. Reads the disk."""
    try:
        if not is_ours(path):
            return False
        names = os.listdir(path) if os.path.isdir(path) else []
        return all(is_ours(os.path.join(path, name)) for name in names)
    except OSError:
        return False
