"""The bridge as an agent command: plain ACP on stdin and stdout."""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from actp.client.bridge import Bridge
from actp.client.paths import Paths
from actp.client.target import Target
from actp.client.text import plain
from actp.errors import ActpError
from actp.wire.lines import READ_BYTES, LineSplitter

_AT_A_TERMINAL = 'waiting for an ACP client on stdin. To ask something yourself, add -p "text".'


def run_bridge(
    target: Target, agent: str, *, name: str | None, paths: Paths, log_file: str | None
) -> int:
    """Carry ACP until the client quits. Raises ActpError if the link is refused or lost."""
    log = _Log(log_file)
    quit_once = threading.Lock()

    def leave(*_: object) -> None:
        if quit_once.acquire(blocking=False):
            threading.Thread(target=bridge.close, daemon=True).start()

    def deliver(data: bytes) -> None:
        try:
            _write_all(sys.stdout.fileno(), data)
        except OSError:
            leave()

    bridge = Bridge(target, agent, deliver, name=name, paths=paths, on_status=log.say)
    try:
        log.note(f"connecting to {agent} at {target.shown}")
        bridge.start()
        for signal_name in ("SIGINT", "SIGTERM", "SIGHUP"):
            if hasattr(signal, signal_name):
                signal.signal(getattr(signal, signal_name), leave)
        if sys.stdin.isatty():
            log.say(_AT_A_TERMINAL)
        threading.Thread(target=_read_stdin, args=(bridge, leave), daemon=True).start()
        if loss := bridge.wait():
            raise ActpError(f"remote session lost: {loss}")
    except ActpError as error:
        log.note(str(error))
        raise
    log.note("the client has quit")
    return 0


class _Log:
    """`note` writes to the log file, if there is one, and `say` to stderr as well."""

    def __init__(self, path: str | None) -> None:
        self._file = _open_log(path) if path else None

    def say(self, words: str) -> None:
        self._write(sys.stderr.fileno(), "actp:", words)
        self.note(words)

    def note(self, words: str) -> None:
        if self._file is not None:
            self._write(self._file, time.strftime("%Y-%m-%d %H:%M:%S"), words)

    def _write(self, descriptor: int, stamp: str, words: str) -> None:
        with suppress(OSError):
            os.write(descriptor, f"{stamp} {plain(words)}\n".encode(errors="replace"))


def _open_log(path: str) -> int:
    try:
        return os.open(os.path.expanduser(path), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        raise ActpError(f"cannot open the log file {path}: {error.strerror}") from None


def _read_stdin(bridge: Bridge, at_end: Callable[[], None]) -> None:
    splitter = LineSplitter()
    while chunk := _read(sys.stdin.fileno()):
        if whole := splitter.feed(chunk):
            bridge.send(whole)
    bridge.send(splitter.finish())
    at_end()


def _read(descriptor: int) -> bytes:
    while True:
        try:
            return os.read(descriptor, READ_BYTES)
        except BlockingIOError:  # some clients hand over pipes that do not block
            select.select([descriptor], [], [])
        except OSError:
            return b""


def _write_all(descriptor: int, data: bytes) -> None:
    written = 0
    while written < len(data):
        try:
            written += os.write(descriptor, memoryview(data)[written:] if written else data)
        except BlockingIOError:
            select.select([], [descriptor], [])
