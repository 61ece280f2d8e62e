"""Change actp's files so that nobody else reads them and nobody sees half of a change."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator

from actp.config.sharing import when_free
from actp.errors import ActpError

LOCK_TIMEOUT_SECONDS = 20


def make_private_folder(path: str) -> None:
    """Like os.makedirs, but the parents that it makes are 0700 too."""
    if not os.path.isdir(path):
        if (parent := os.path.dirname(path)) not in ("", path):
            make_private_folder(parent)
        os.makedirs(path, 0o700, exist_ok=True)


def write_private(
    path: str, content: str | bytes, *, mode: int = 0o600, modified_at: float | None = None
) -> None:
    """Replace a file atomically, with synced content. On ActpError the old one is as it was."""
    data = content.encode() if isinstance(content, str) else content
    target = os.path.realpath(path)  # A link into someone's dotfiles stays a link.
    try:
        _replace(target, data, mode, modified_at)
    except OSError as error:
        disk_is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        if not (disk_is_full and _overwrite(target, data, modified_at)):
            raise ActpError(f"cannot write {path}: {error.strerror}") from None


def _replace(path: str, data: bytes, mode: int, modified_at: float | None) -> None:
    folder = os.path.dirname(path)
    make_private_folder(folder)
    descriptor, temporary = tempfile.mkstemp(".tmp", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.chmod(temporary, mode)
        _set_time(temporary, modified_at)
        when_free(os.replace, temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    _sync_folder(folder)


def _sync_folder(folder: str) -> None:
    """Without this, a power cut could undo a rename. Windows cannot open a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _set_time(path: str, modified_at: float | None) -> None:
    if modified_at is not None:
        with contextlib.suppress(OSError):  # some network file systems refuse
            os.utime(path, (modified_at, modified_at))


def _overwrite(path: str, data: bytes, modified_at: float | None) -> bool:
    """A token must be revocable on a full disk, and a file that shrinks needs no new space."""
    try:
        with open(path, "r+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if len(data) > size:
                return False
            file.write(data.ljust(size, b"\n"))  # so that it is valid before it is cut, too
            file.truncate(len(data))
    except OSError:
        return False
    _set_time(path, modified_at)
    return True


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Hold this from reading a file to writing it, so that two changes cannot undo each other."""
    import filelock

    lock = filelock.FileLock(f"{path}.lock", timeout=LOCK_TIMEOUT_SECONDS, mode=0o600)
    try:
        make_private_folder(os.path.dirname(path))
        lock.acquire()
    except filelock.Timeout:
        raise ActpError(f"another actp is still changing {path}; try again") from None
    except OSError as error:
        raise ActpError(f"cannot write {path}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()
