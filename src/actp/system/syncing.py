"""Puts files and folders on the disk, so that they outlast a power cut."""

import errno
import os
import sys
from pathlib import Path


def sync_file(descriptor: int) -> None:
    """Returns once the file's data is on the disk. Raises OSError."""
    if sys.platform == "linux":
        os.fdatasync(descriptor)
    elif sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # fsync stops at the drive's cache
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
            os.fsync(descriptor)
    else:
        os.fsync(descriptor)


def sync_path(path: Path) -> None:
    """Syncs a file, or a folder's list of names where the system can. Raises OSError."""
    if not path.is_dir():
        with open(path, "rb+" if sys.platform == "win32" else "rb") as file:
            sync_file(file.fileno())
    elif sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # this file system does not sync folders
                raise
        finally:
            os.close(descriptor)
