"""Tells when a name appears in a folder. Only Linux has this."""

import ctypes
import os
import select
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

IN_MOVED_TO = 0x80
IN_CREATE = 0x100
IN_Q_OVERFLOW = 0x4000
IN_IGNORED = 0x8000
IN_ONLYDIR = 0x1000000
IN_DONT_FOLLOW = 0x2000000
IN_ISDIR = 0x40000000
READ_BYTES = 1 << 20
SHARE = 1 / 4  # of the user's watches; their editors need some too

_EVENT = struct.Struct("iI4xI")  # its watch, its mask, and the length of the name that follows


class Arrival(NamedTuple):
    folder: str  # "" if the kernel has lost count
    name: str
    is_folder: bool


class Inotify:
    """Where the kernel refuses an instance, it watches nothing."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor: int = self._libc.inotify_init1(0)
        self._folders: dict[int, str] = {}
        self._limit = 0
        if self._descriptor >= 0:
            os.set_inheritable(self._descriptor, False)
            with suppress(OSError):
                allowed = Path("/proc/sys/fs/inotify/max_user_watches").read_text()
                self._limit = int(int(allowed) * SHARE)

    def watch(self, folder: str) -> bool:
        """Returns whether that worked."""
        if len(self._folders) >= self._limit:
            return False
        mask = IN_CREATE | IN_MOVED_TO | IN_ONLYDIR | IN_DONT_FOLLOW
        watch: int = self._libc.inotify_add_watch(self._descriptor, os.fsencode(folder), mask)
        if watch >= 0:
            self._folders[watch] = folder
        return watch >= 0

    def read(self, seconds: float) -> Iterator[Arrival]:
        """Waits up to that long for the first."""
        if sys.platform != "linux":
            raise OSError("only Linux has inotify")
        poll = select.poll()
        if self._descriptor >= 0:
            poll.register(self._descriptor, select.POLLIN)
        data = os.read(self._descriptor, READ_BYTES) if poll.poll(seconds * 1000) else b""
        end = 0
        while end < len(data):
            watch, mask, length = _EVENT.unpack_from(data, end)
            start = end + _EVENT.size
            end = start + length
            if mask & IN_IGNORED:
                self._folders.pop(watch, None)
            elif mask & IN_Q_OVERFLOW or watch in self._folders:
                name = os.fsdecode(data[start:end].rstrip(b"\0"))
                yield Arrival(self._folders.get(watch, ""), name, bool(mask & IN_ISDIR))

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
