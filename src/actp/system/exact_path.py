"""Opens a path with no link on the way to it. Light, since a sandbox's launcher imports it."""

import os
import sys


def open_exactly(path: str, *, may_be_link: bool = False) -> int:
    """Open a real path. Raises OSError if a sandbox has since put a link on the way to it."""
    if sys.platform != "linux":
        raise OSError("only Linux can do that safely")
    descriptor = os.open(path, os.O_PATH | (os.O_NOFOLLOW if may_be_link else 0))
    if os.readlink(f"/proc/self/fd/{descriptor}") != path:
        os.close(descriptor)
        raise OSError(f"{path} has become a link")
    return descriptor


def inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)
