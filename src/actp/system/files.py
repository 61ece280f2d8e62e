"""What the system can tell about a file that another program may be saving."""

import os
import signal
import sys
from contextlib import suppress


def is_open_for_writing(path: str) -> bool:
    """False also where the system cannot tell. Linux refuses a read lease on such a file."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with open(path, "rb") as file:
            # A writer that arrives during the lease signals us. SIGIO, the default, is fatal.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class FileIdentity:
    """Tells a file that was replaced from one that was rewritten in place."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._inode: int | None = None
        self._descriptor: int | None = None

    def remember(self) -> None:
        self.forget()
        with suppress(OSError):
            # Held open, so that no new file gets its inode. Windows could then not replace it.
            if sys.platform != "win32":
                self._descriptor = os.open(self._path, os.O_RDONLY)
            self._inode = os.stat(self._descriptor or self._path).st_ino

    def forget(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None
        self._inode = None

    def was_replaced(self) -> bool:
        try:
            return self._inode not in (None, os.stat(self._path).st_ino)
        except OSError:
            return False
