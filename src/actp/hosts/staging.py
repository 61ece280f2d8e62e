"""The links and modes of a host's files, while those wait in a folder on this machine.

Windows has no modes, and lets few users make links. There a link waits as a file with its target.
"""

import sys
import tarfile
from pathlib import Path

_LINK_SUFFIX = ".actp-link"


def make_link(path: Path, target: str) -> None:
    if sys.platform == "win32":
        path.with_name(path.name + _LINK_SUFFIX).write_bytes(target.encode())
    else:
        path.symlink_to(target)


def restore(folder: Path, entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """The entry for a file of `folder`, as the host is to have it."""
    if sys.platform == "win32":
        entry.mode = 0o755
    if entry.name.endswith(_LINK_SUFFIX):
        entry.linkname = (folder / entry.name).read_bytes().decode()
        entry.name = entry.name.removesuffix(_LINK_SUFFIX)
        entry.type = tarfile.SYMTYPE
        entry.size = 0
    return entry
