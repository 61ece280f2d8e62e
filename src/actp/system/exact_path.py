"""Opens a path with no link on the way to it. Light, since a sandbox's launcher imports it."""

import os
import sys


def open_exactly(path: str) -> int:
    """Open a real path. Raises OSError if a sandbox has since put a link on the way to it."""
    if sys.platform != "linux":
        raise OSError("only Linux can do that safely")
    descriptor = os.open(path, os.O_PATH)
    if os.readlink(f"/proc/self/fd/{descriptor}") != path:
        os.close(descriptor)
        raise OSError(f"{path} has become a link")
    return descriptor
