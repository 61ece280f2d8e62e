"""Empty folders and files that hold names in a workspace, since only what exists can be mounted.

Removing one unmounts it in every sandbox. So each sandbox has a read lock on its workspaces, and
placeholders are removed only where there is none, by whichever server sees the last one end.
Light, since a sandbox's launcher imports it.
"""

import os
import stat
import struct
import sys
import time

from actp.system.exact_path import open_exactly

MODE = 0o1755  # the sticky bit tells ours from the user's
FILE_MODE = 0o1644
TURN_SECONDS = 1.0  # to wait for a removal, which is brief; any program can hold that lock
POLL_SECONDS = 0.005
_WHOLE_FILE_LOCK = struct.Struct("h62x")  # a `struct flock` starts with its type

Placeholders = dict[str, str | None]  # a file's text, or None for a folder, by real path


def is_ours(path: str) -> bool:
    """Whether it is a placeholder, or began as one."""
    return os.path.lexists(path) and bool(os.lstat(path).st_mode & stat.S_ISVTX)


def lock(workspace: str) -> None:
    """Keeps placeholders there while this process or a fork of it runs, up to an exec."""
    if sys.platform != "linux":
        raise OSError("only Linux has a sandbox")
    import fcntl

    descriptor = os.open(workspace, os.O_RDONLY | os.O_DIRECTORY)
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE_LOCK.pack(fcntl.F_RDLCK))
    _take_turn(descriptor)  # a removal that missed our lock ends first
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def create(placeholders: Placeholders) -> None:
    """Creates those that are missing. Call `lock` first. Raises OSError."""
    for path, text in sorted(placeholders.items()):
        folder = open_exactly(os.path.dirname(path))
        name = os.path.basename(path)
        try:
            if text is None:
                os.mkdir(name, MODE, dir_fd=folder)
            else:
                file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, FILE_MODE, dir_fd=folder)
                os.write(file, text.encode())
                os.close(file)
        except FileExistsError:
            pass
        finally:
            os.close(folder)


def remove(workspace: str, placeholders: Placeholders) -> None:
    """Removes them, unless a sandbox runs there. One that the user has written in is theirs."""
    if sys.platform != "linux":
        return
    import fcntl
    from contextlib import suppress

    with suppress(OSError):
        descriptor = os.open(workspace, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not _take_turn(descriptor):
                return
            found = fcntl.fcntl(descriptor, fcntl.F_GETLK, _WHOLE_FILE_LOCK.pack(fcntl.F_WRLCK))
            if _WHOLE_FILE_LOCK.unpack(found) != (fcntl.F_UNLCK,):
                return
            for path, text in sorted(placeholders.items(), reverse=True):
                with suppress(OSError):
                    _remove_one(path, text)
        finally:
            os.close(descriptor)


def _remove_one(path: str, text: str | None) -> None:
    from actp.system.links import exactly, read_exactly

    with exactly(path) as found, exactly(os.path.dirname(path)) as folder:
        mode = os.stat(found).st_mode
        if not mode & stat.S_ISVTX:
            return
        os.chmod(found, stat.S_IMODE(mode) & ~stat.S_ISVTX)
        name = os.path.join(folder, os.path.basename(path))
        if stat.S_ISDIR(mode):
            os.rmdir(name)
        elif text is not None and read_exactly(path) == text.encode():
            os.unlink(name)


def _take_turn(descriptor: int) -> bool:
    if sys.platform != "linux":
        return False
    import fcntl

    for _ in range(int(TURN_SECONDS / POLL_SECONDS)):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(POLL_SECONDS)
        except OSError:  # NFS has no such lock for a folder
            return True
        else:
            return True
    return False
