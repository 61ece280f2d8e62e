"""Runs Git with no hooks, no network and nothing from the caller's own Git variables."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from actp.errors import ActpError
from actp.system.commands import program

TIMEOUT_SECONDS = 600.0  # a named pipe in place of a .gitignore would hold Git for ever
OUTPUT_BYTES = 128 << 20  # a few small trees can name billions of files
ALLOCATION_BYTES = 1 << 30  # a small pack can claim a huge object
PIPE_BYTES = 4096  # so much can be written before anything is read
NOWHERE = "/dev/null"  # Git for Windows knows this name too
_SETTINGS = (
    f"core.hooksPath={NOWHERE}",
    "core.fsmonitor=",
    "core.longpaths=true",
    "gc.auto=0",
    "protocol.allow=never",
)
_USERS_OWN = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH")
_NO_WINDOW = 0x08000000 if sys.platform == "win32" else 0


class GitFailed(ActpError):
    pass


def encode(path: str) -> bytes:
    return path.encode(sys.getfilesystemencoding(), "surrogateescape")


def decode(data: bytes) -> str:
    return data.decode(sys.getfilesystemencoding(), "surrogateescape")


def join(records: Iterable[str], end: str = "\0") -> bytes:
    return encode("".join(record + end for record in records))


def split(output: bytes) -> list[str]:
    return decode(output).split("\0")[:-1]


class Git:
    def __init__(self, cwd: Path, variables: dict[str, str] | None = None) -> None:
        """`variables` are the whole environment."""
        self._cwd = cwd
        self._variables = variables or _environment()

    def using(self, **variables: object) -> "Git":
        return Git(self._cwd, self._variables | {k: str(v) for k, v in variables.items()})

    def inside(self, folder: Path) -> "Git":
        return Git(folder, self._variables | {"GIT_WORK_TREE": str(folder)})

    def start(
        self, *args: str, stdin: IO[bytes] | int = subprocess.PIPE, stdout: IO[bytes] | None = None
    ) -> "subprocess.Popen[bytes]":
        options = [word for setting in _SETTINGS for word in ("-c", setting)]
        try:
            return subprocess.Popen(
                [program("git"), *options, *args],
                cwd=self._cwd,
                env=self._variables,
                stdin=stdin,
                stdout=stdout or subprocess.PIPE,
                stderr=subprocess.PIPE,
                creationflags=_NO_WINDOW,
            )
        except FileNotFoundError:
            if not self._cwd.is_dir():
                raise ActpError(f"The folder {self._cwd} is gone.") from None
            raise ActpError("Copies need Git 2.34 or later on both machines. Install it.") from None

    def run(
        self,
        *args: str,
        feed: bytes | IO[bytes] = b"",
        into: IO[bytes] | None = None,
        ok: Iterable[int] = (0,),
    ) -> bytes:
        """Raises GitFailed, unless the exit status is in `ok`."""
        stdin = subprocess.PIPE if isinstance(feed, bytes) else feed
        with self.start(*args, stdin=stdin, stdout=into) as process, _deadline(process):
            errors: list[bytes] = []
            helpers = [threading.Thread(target=_drain, args=(process, errors), daemon=True)]
            if isinstance(feed, bytes) and len(feed) <= PIPE_BYTES:
                _feed(process, feed)
            elif isinstance(feed, bytes):
                helpers.append(threading.Thread(target=_feed, args=(process, feed), daemon=True))
            for helper in helpers:
                helper.start()
            output = process.stdout.read(OUTPUT_BYTES) if process.stdout else b""
            if len(output) == OUTPUT_BYTES:
                process.kill()
                errors.append(b"there are too many files")
            for helper in helpers:
                helper.join()
            if process.wait() not in ok:
                reason = b"".join(errors).decode(errors="replace").strip()[-500:]
                command = next(word for word in args if word[0] != "-" and "=" not in word)
                raise GitFailed(f"git {command} failed: {reason or 'it was stopped'}")
        return output

    def text(self, *args: str, feed: bytes = b"", ok: Iterable[int] = (0,)) -> str:
        return decode(self.run(*args, feed=feed, ok=ok)).rstrip("\n")

    def succeeds(self, *args: str) -> bool:
        try:
            self.run(*args)
        except GitFailed:
            return False
        return True


def _environment() -> dict[str, str]:
    env = {k: v for k, v in os.environ.items() if k[:4] != "GIT_" or k in _USERS_OWN}
    return env | {
        "GIT_OPTIONAL_LOCKS": "0",
        "GIT_NO_LAZY_FETCH": "1",
        "GIT_ALLOW_PROTOCOL": "none",
        "GIT_NO_REPLACE_OBJECTS": "1",
        "GIT_ALLOC_LIMIT": str(ALLOCATION_BYTES),
        "LC_ALL": "C",
    }


@contextmanager
def _deadline(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    timer = threading.Timer(TIMEOUT_SECONDS, process.kill)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        process.kill()


def _feed(process: "subprocess.Popen[bytes]", data: bytes) -> None:
    assert process.stdin
    with suppress(OSError), process.stdin:  # Git has exited, and its status says why
        process.stdin.write(data)


def _drain(process: "subprocess.Popen[bytes]", errors: list[bytes]) -> None:
    assert process.stderr
    while data := process.stderr.read(4096):
        errors[:] = [*errors[-1:], data]
