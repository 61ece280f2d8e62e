"""Mounts that a sandbox's launcher makes, and bubblewrap takes along with the folder they are in.

Bubblewrap would read the whole mount table for each one that it made itself. Those that are made
after `share` reach the running sandbox too. Linux only, and the standard library only.
"""

import ctypes
import os
import stat
import struct
import sys

from actp.system.exact_path import inside, open_exactly

assert sys.platform == "linux"

MS_RDONLY = 1
MS_NOSUID_AND_NODEV = 6  # else bubblewrap would remount it by name, and so follow a link
MS_REMOUNT = 32
MS_BIND = 4096
MS_REC = 16384
MS_SHARED = 1 << 20
LOCKED_MOUNT_FLAGS = 14  # nosuid, nodev and noexec, which a remount must repeat
SYS_OPEN_TREE = 428  # on every architecture
SYS_MOVE_MOUNT = 429
SYS_MOUNT_SETATTR = 442
AT_EMPTY_PATH = 0x1000
OPEN_TREE_CLONE = 1
MOVE_MOUNT_EMPTY_PATHS = 0x44
SOCKET_PATH_COLUMN = 7  # in /proc/net/unix

_READ_ONLY_ATTRIBUTES = struct.pack("4Q", MS_RDONLY, 0, 0, 0)  # a `struct mount_attr`
_libc = ctypes.CDLL(None, use_errno=True)


def mount_all(sources: list[str], modes: list[str], targets: list[str]) -> None:
    """A mode is "rw", "ro", or "link" for a link that is held in its place. Raises OSError."""
    # Sources are opened first, since a mount may cover a later one.
    opened = [
        open_exactly(source, may_be_link=mode == "link")
        for source, mode in zip(sources, modes, strict=True)
    ]
    for source, mode, target in zip(opened, modes, targets, strict=True):
        if not _bind(source, mode, target):
            raise OSError(f"cannot mount {target}: {os.strerror(ctypes.get_errno())}")
        os.close(source)


def _bind(source: int, mode: str, target: str) -> bool:
    def attempt(flags: int) -> bool:
        place = open_exactly(target, may_be_link=mode == "link")
        names = (b"/proc/self/fd/%d" % descriptor for descriptor in (source, place))
        failed = _libc.mount(*names, None, ctypes.c_ulong(flags), None)
        os.close(place)
        return not failed

    # The kernel insists on taking along the machine's own mounts, if the source has any.
    if not attempt(MS_BIND) and not attempt(MS_BIND | MS_REC):
        return False
    if mode == "rw":
        return True
    kept = os.statvfs(source).f_flag & LOCKED_MOUNT_FLAGS
    return attempt(MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID_AND_NODEV | kept)


def share() -> None:
    """Nothing passes back to the machine: from a new user namespace, mounts only propagate in."""
    _libc.mount(None, b"/", None, ctypes.c_ulong(MS_SHARED | MS_REC), None)


def restore(read_only: list[str]) -> None:
    """Covers again what was replaced from outside, which unmounts it. Needs Linux 5.12."""
    for path in read_only:
        try:
            place = open_exactly(path, may_be_link=True)
        except OSError:
            continue
        if not os.statvfs(place).f_flag & MS_RDONLY:
            # A remount would not propagate, so the mount is made read-only before it is attached.
            tree = _libc.syscall(SYS_OPEN_TREE, place, b"", OPEN_TREE_CLONE | AT_EMPTY_PATH)
            if tree >= 0:
                attributes = _READ_ONLY_ATTRIBUTES, ctypes.c_size_t(len(_READ_ONLY_ATTRIBUTES))
                if not _libc.syscall(SYS_MOUNT_SETATTR, tree, b"", AT_EMPTY_PATH, *attributes):
                    _libc.syscall(SYS_MOVE_MOUNT, tree, b"", place, b"", MOVE_MOUNT_EMPTY_PATHS)
                os.close(tree)
        os.close(place)


def _real_path(path: bytes) -> str:
    """From the kernel, which is several times faster than os.path.realpath. Raises OSError."""
    descriptor = os.open(path, os.O_PATH)
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


class SocketCovers:
    """Puts /dev/null over the sockets that programs outside have bound in the `visible` folders.

    Make it in the machine's network, whose table it reads.
    """

    def __init__(self, visible: list[str], granted: list[str]) -> None:
        self._visible = visible
        self._granted = granted
        self._table = open("/proc/net/unix", "rb")  # noqa: SIM115 - it is read until the exit
        self._seen: set[tuple[bytes, ...]] = set()

    def update(self) -> None:
        self._table.seek(0)
        rows = (line.split(None, SOCKET_PATH_COLUMN) for line in self._table.read().split(b"\n"))
        bound = {tuple(row[-2:]) for row in rows if row and row[-1].startswith(b"/")}
        for name in {name for _, name in bound - self._seen}:
            try:
                self._cover(_real_path(name))
            except OSError:  # it has gone
                continue
        self._seen = bound

    def _cover(self, path: str) -> None:
        is_visible = any(inside(path, folder) for folder in self._visible)
        is_granted = any(inside(path, each) for each in self._granted)
        if is_visible and not is_granted and stat.S_ISSOCK(os.lstat(path).st_mode):
            mount_all([os.devnull], ["rw"], [path])
