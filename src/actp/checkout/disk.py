"""Reads and writes a folder's files, never through a link.

Where the system allows it, each step of a path is opened from the one before. So a process that
swaps a folder for a link at the wrong moment gains nothing.
"""

import ctypes
import errno
import os
import re
import stat
import sys
import unicodedata
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

from actp.checkout.git import decode, encode
from actp.checkout.records import EXECUTABLE, FILE, LINK
from actp.config.sharing import when_free

PATH_BYTES = 4000
NAME_BYTES = 255
PATH_DEPTH = 100
TEMPORARY_PREFIX = ".actp-tmp-"
_WINDOWS = sys.platform == "win32"
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
_BINARY = getattr(os, "O_BINARY", 0)
_DIRECTORY = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0)
_JUNCTION = 0xA0000003  # a reparse tag
_EXCHANGE = 2  # the flag of Linux's renameat2, and of macOS's renameatx_np
# What some file system takes for .git: macOS skips these characters, and Windows has aliases.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_DOT_GIT = re.compile(r"(^|[/\\])(\.git|git~1)[. ]*($|[/\\:])", re.IGNORECASE)
_NOT_ON_WINDOWS = re.compile(
    r'[\x00-\x1f<>:"\\|?*]|[. ]($|/)|(^|/)(con|prn|aux|nul|com\d|lpt\d|conin\$|conout\$) *($|[./])',
    re.IGNORECASE,
)


class File(NamedTuple):
    mode: str
    data: bytes


class Blocked(Exception):
    """Something else is at `path`, which is the file's own or one of its folders'."""

    def __init__(self, path: str) -> None:
        self.path = path


def is_safe(path: str) -> bool:
    """Whether the path names a file inside the folder and outside any .git."""
    names = encode(path).split(b"/")
    return not (
        len(encode(path)) > PATH_BYTES
        or len(names) > PATH_DEPTH
        or any(name in (b"", b".", b"..") or len(name) > NAME_BYTES for name in names)
        or "\0" in path
        or TEMPORARY_PREFIX in path
        or _DOT_GIT.search(_INVISIBLE.sub("", path))
        or (_WINDOWS and _NOT_ON_WINDOWS.search(path))
    )


def fold(path: str) -> str:
    """A key that is equal for any names that macOS or Windows may treat as the same file."""
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", path)).casefold()


def parents(path: str) -> list[str]:
    """The folders above `path`, outermost first."""
    return [path[:index] for index, character in enumerate(path) if character == "/"]


@cache
def _exchange_call() -> Callable[..., int] | None:
    library = ctypes.CDLL(None)
    return getattr(library, "renameat2", None) or getattr(library, "renameatx_np", None)


class _Place(NamedTuple):
    """An open folder. Windows cannot open one, so there it is a path."""

    fd: int | None
    prefix: str

    def stat(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(self.prefix + name, dir_fd=self.fd)
        except FileNotFoundError:
            return None

    def names(self) -> list[str]:
        return os.listdir(self.prefix if self.fd is None else self.fd)

    def open(self, name: str, flags: int, mode: int = 0o666) -> int:
        return os.open(self.prefix + name, flags | _NO_FOLLOW | _BINARY, mode, dir_fd=self.fd)

    def rename(self, old: str, new: str) -> None:
        when_free(
            os.replace, self.prefix + old, self.prefix + new, src_dir_fd=self.fd, dst_dir_fd=self.fd
        )

    def unlink(self, name: str) -> None:
        with suppress(FileNotFoundError):
            when_free(os.unlink, self.prefix + name, dir_fd=self.fd)

    def exchange(self, one: str, other: str) -> bool:
        """Swaps two files in one step. False where the system cannot."""
        if self.fd is None or not (call := _exchange_call()):
            return False
        names = (self.fd, os.fsencode(one), self.fd, os.fsencode(other))
        return call(*names, _EXCHANGE) == 0

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)


class Disk:
    def __init__(self, root: Path, file_bytes: int) -> None:
        self.root = root
        self.file_bytes = file_bytes
        self.has_modes = not _WINDOWS
        self.has_links = not _WINDOWS
        self.folds_names = sys.platform in ("win32", "darwin")

    @contextmanager
    def _place(self, path: str, create: bool = False) -> Iterator[tuple[_Place, str]]:
        """The file's folder and name. Raises Blocked or FileNotFoundError."""
        if _WINDOWS:
            place = _Place(None, f"{self.root}{os.sep}")
        else:
            place = _Place(os.open(self.root, _DIRECTORY), "")
        try:
            for folder in parents(path):
                outer = place
                place = self._enter(outer, folder, create)
                outer.close()
            self._check_spelling(place, path)
            yield place, path.rpartition("/")[2]
        finally:
            place.close()

    def _enter(self, place: _Place, folder: str, create: bool) -> _Place:
        name = folder.rpartition("/")[2]
        self._check_spelling(place, folder)
        if create and not place.stat(name):
            with suppress(FileExistsError):
                os.mkdir(place.prefix + name, dir_fd=place.fd)
        if place.fd is None:
            found = os.lstat(place.prefix + name)
            if not stat.S_ISDIR(found.st_mode) or getattr(found, "st_reparse_tag", 0) == _JUNCTION:
                raise Blocked(folder)
            return _Place(None, place.prefix + name + os.sep)
        try:
            return _Place(place.open(name, _DIRECTORY), "")
        except OSError as error:
            if error.errno in (errno.ENOTDIR, errno.ELOOP):
                raise Blocked(folder) from None
            raise

    def _check_spelling(self, place: _Place, path: str) -> None:
        """A name that reaches a file of another name is blocked by that file."""
        name = path.rpartition("/")[2]
        if self.folds_names and name != "." and place.stat(name):
            names = place.names()
            if name not in names and name not in (unicodedata.normalize("NFC", n) for n in names):
                raise Blocked(path)

    def stat(self, path: str) -> os.stat_result | None:
        with suppress(Blocked, FileNotFoundError), self._place(path) as (place, name):
            return place.stat(name)
        return None

    def names(self, folder: str) -> list[str]:
        with suppress(Blocked, FileNotFoundError), self._place(f"{folder}/.") as (place, _):
            return place.names()
        return []

    def open(self, path: str) -> IO[bytes] | None:
        """Only a regular file."""
        with suppress(Blocked, FileNotFoundError), self._place(path) as (place, name):
            return _open_regular(place, name)
        return None

    def read(self, path: str) -> File | None:
        """None unless a file or a link is there. Raises Blocked for a file that is too large."""
        try:
            with self._place(path) as (place, name):
                found = place.stat(name)
                if not found or found.st_size <= self.file_bytes or stat.S_ISDIR(found.st_mode):
                    return self._read(place, name)
        except (Blocked, FileNotFoundError):
            return None
        raise Blocked(path)

    def _read(self, place: _Place, name: str) -> File | None:
        found = place.stat(name)
        if found and stat.S_ISLNK(found.st_mode):
            return File(LINK, encode(os.readlink(place.prefix + name, dir_fd=place.fd)))
        if not found or not (file := _open_regular(place, name)):
            return None
        with file:
            data = file.read(found.st_size + 1)
            if len(data) > found.st_size:  # it has grown
                data += file.read(self.file_bytes)
        return File(EXECUTABLE if self.has_modes and found.st_mode & 0o100 else FILE, data)

    def as_stored(self, file: File) -> File:
        """What reading gives after this is written."""
        kept = self.has_links if file.mode == LINK else self.has_modes
        return file if kept else File(FILE, file.data)

    def swap(self, path: str, old: File | None, new: File | None, temporary: str) -> bool:
        """Puts `new` in the place of `old`. Returns False, having changed nothing, if `old` is
        no longer what is there. Raises Blocked.

        The old file is checked after it has been moved to `temporary`, so that a save at the last
        moment is seen.
        """
        with self._place(path, create=new is not None) as (place, name):
            if new is None:
                place.rename(name, temporary)
                if self._read(place, temporary) != old:
                    _put_back(place, temporary, name)
                    return False
                place.unlink(temporary)
                return True
            try:
                self._create(place, temporary, new, like=place.stat(name))
                if old is None:
                    return _add(place, temporary, name, path)
                return self._replace(place, temporary, name, old)
            finally:
                place.unlink(temporary)

    def _replace(self, place: _Place, temporary: str, name: str, old: File) -> bool:
        if self._read(place, name) != old:
            return False
        if not place.exchange(temporary, name):
            place.rename(temporary, name)
        elif self._read(place, temporary) != old:
            place.exchange(temporary, name)
            return False
        return True

    def _create(self, place: _Place, name: str, file: File, like: os.stat_result | None) -> None:
        if file.mode == LINK:
            os.symlink(decode(file.data), place.prefix + name, dir_fd=place.fd)
            return
        executable = file.mode == EXECUTABLE
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(place.open(name, flags, 0o777 if executable else 0o666), "wb") as output:
            if sys.platform != "win32" and like and stat.S_ISREG(like.st_mode):
                bits = like.st_mode & 0o777
                if self.has_modes and executable != bool(bits & 0o100):
                    bits = bits | (bits & 0o444) >> 2 if executable else bits & 0o666
                with suppress(OSError):  # not every file system has permissions
                    os.fchmod(output.fileno(), bits)
            output.write(file.data)

    def put(self, path: str, data: bytes) -> None:
        """Replaces whatever file is there. Raises Blocked."""
        temporary = TEMPORARY_PREFIX + "put"
        with self._place(path, create=True) as (place, name):
            place.unlink(temporary)
            self._create(place, temporary, File(FILE, data), like=None)
            try:
                place.rename(temporary, name)
            except IsADirectoryError:
                raise Blocked(path) from None

    def rename(self, path: str, name: str) -> None:
        """Within its folder."""
        with self._place(path) as (place, old):
            place.rename(old, name)

    def unlink(self, path: str) -> None:
        with suppress(Blocked, FileNotFoundError), self._place(path) as (place, name):
            place.unlink(name)

    def remove_empty_parents(self, path: str, spare: Container[str]) -> None:
        with suppress(Blocked, OSError):
            for folder in reversed(parents(path)):
                if folder in spare:
                    return
                with self._place(folder) as (place, name):
                    os.rmdir(place.prefix + name, dir_fd=place.fd)


def _open_regular(place: _Place, name: str) -> IO[bytes] | None:
    found = place.stat(name)
    if not found or not stat.S_ISREG(found.st_mode):
        return None
    fd = place.open(name, os.O_RDONLY)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        return None
    return open(fd, "rb")


def _add(place: _Place, temporary: str, name: str, path: str) -> bool:
    if found := place.stat(name):
        if stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
            return False
        try:
            os.rmdir(place.prefix + name, dir_fd=place.fd)
        except OSError:
            raise Blocked(path) from None
    return _rename_if_free(place, temporary, name)


def _rename_if_free(place: _Place, old: str, new: str) -> bool:
    """Renames unless `new` exists, and returns whether it did. The old name may remain too."""
    try:
        if place.fd is None:
            os.rename(place.prefix + old, place.prefix + new)
        else:
            os.link(old, new, src_dir_fd=place.fd, dst_dir_fd=place.fd, follow_symlinks=False)
    except OSError:  # the name is taken, or the file system has no hard links
        if place.stat(new):
            return False
        place.rename(old, new)
    return True


def _put_back(place: _Place, temporary: str, name: str) -> None:
    _rename_if_free(place, temporary, name)  # otherwise a still newer save has replaced it
    place.unlink(temporary)
