"""Change actp's files so that nobody else reads them and nobody sees half of a change."""

import contextlib
import errno
import os
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping

from actp.config import editing
from actp.config.reading import read_text
from actp.errors import ActpError

LOCK_TIMEOUT_SECONDS = 20


def make_private_folder(path: str) -> None:
    """Like os.makedirs, but the parents that it makes are 0700 too."""
    if not os.path.isdir(path):
        if (parent := os.path.dirname(path)) not in ("", path):
            make_private_folder(parent)
        os.makedirs(path, 0o700, exist_ok=True)


def write_private(path: str, text: str) -> None:
    """Replace a file, with mode 0600. On ActpError the old one is as it was."""
    target, aside = os.path.realpath(path), ""  # A link into someone's dotfiles stays a link.
    try:
        make_private_folder(os.path.dirname(target))
        descriptor, aside = tempfile.mkstemp(".tmp", dir=os.path.dirname(target))
        with open(descriptor, "w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(aside, target)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(aside)
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and _overwrite(target, text.encode()):
            return
        raise ActpError(f"cannot write {path}: {error.strerror}") from None


def _overwrite(path: str, data: bytes) -> bool:
    """A token must be revocable on a full disk, and a file that shrinks needs no new space."""
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if len(data) <= size:
            file.write(data.ljust(size, b"\n"))  # so that it is valid before it is cut, too
            file.truncate(len(data))
            return True
    return False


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


def write_edited(path: str, text: str) -> None:
    """Replace a person's file, and keep its BOM: without it, some Windows tools misread UTF-8."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(BOM_UTF8)) == BOM_UTF8:
            text = "\ufeff" + text
    write_private(path, text)


def append_entry(path: str, entry: Mapping[str, object], key: str) -> None:
    """Add to the list `key` in a valid file. The caller has the lock."""
    write_edited(path, editing.appended(read_text(path), [key], dict(entry)))


def remove_entries(path: str, indexes: Iterable[int], key: str) -> None:
    write_edited(path, editing.removed(read_text(path), [key], *sorted(indexes)))
