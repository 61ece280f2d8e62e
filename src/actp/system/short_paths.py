"""Short names for Unix sockets, whose paths are limited to about 104 bytes."""

import hashlib
import os
import stat
import sys
from contextlib import suppress

from actp.system.sockets import SHORT_PATH_BYTES

DIGEST_CHARACTERS = 16


def short_path(folder: str, name: str, *, room: int) -> str:
    """A lasting path to `name` in `folder`, to which `room` bytes can be added. Raises OSError."""
    path = os.path.join(folder, name)
    if sys.platform == "win32" or len(os.fsencode(path)) + room < SHORT_PATH_BYTES:
        return path
    links = f"/tmp/actp-sockets-{os.geteuid()}"
    with suppress(FileExistsError):
        os.mkdir(links, 0o700)
    found = os.lstat(links)
    if found.st_uid != os.geteuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise OSError(f"{links} is not a private folder of ours; choose a shorter state_dir")
    link = os.path.join(links, hashlib.sha256(os.fsencode(folder)).hexdigest()[:DIGEST_CHARACTERS])
    with suppress(FileExistsError):
        os.symlink(folder, link)
    return os.path.join(link, name)
