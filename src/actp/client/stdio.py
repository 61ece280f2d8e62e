"""The bridge as an agent command: plain ACP on stdin and stdout."""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from actp.client.link import LinkOptions, make_bridge
from actp.client.notices import Notices
from actp.client.target import Target
from actp.client.text import plain
from actp.errors import ActpError
from actp.wire import rpc
from actp.wire.lines import READ_BYTES, LineSplitter

FIRST_REQUEST_SECONDS = 3.0  # that a bridge which cannot start waits for `initialize`
FIRST_READ_SECONDS = 0.02  # a dial by ssh can end before the thread that reads stdin has run
WATCH_SECONDS = 0.5  # between looks at whether the bridge is online

_AT_A_TERMINAL = 'waiting for an ACP client on stdin. To ask something yourself, add -p "text".'


def run_bridge(target: Target, agent: str, options: LinkOptions, log_file: str | None) -> int:
    """Carry ACP until the client quits. Raises ActpError if the link is refused or lost."""
    with explaining_failure():
        log = _Log(log_file)
        relay = _Relay(target, agent, options, log.say)
        log.note(f"connecting to {agent} at {target.shown}")
        try:
            relay.connect()
        except ActpError as error:
            log.note(str(error))
            raise
    for signal_name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, signal_name):
            signal.signal(getattr(signal, signal_name), relay.leave)
    if sys.stdin.isatty():
        log.say(_AT_A_TERMINAL)
    if loss := relay.run():
        problem = f"remote session lost: {loss}"
        log.note(problem)
        raise ActpError(problem)
    log.note("the client has quit")
    return 0


@contextmanager
def explaining_failure() -> Iterator[None]:
    """Gives a failure to start to the client too, and raises it again."""
    try:
        yield
    except (ActpError, OSError) as error:
        refuse_client(str(error))
        raise


def refuse_client(problem: str) -> None:
    """Answers the first request with an error. Editors show that, and hide our stderr."""
    if sys.stdin.isatty():
        return
    error = rpc.RpcError(rpc.INTERNAL_ERROR, f"actp: {plain(problem)}")

    def answer() -> None:
        first = next(_batches(), b"").partition(b"\n")[0]
        message = rpc.parse(first)
        if message and message.method and message.id is not None:
            with suppress(OSError):
                _write_all(sys.stdout.fileno(), rpc.error(message.id, error) + b"\n")

    answering = threading.Thread(target=answer, daemon=True)
    answering.start()
    answering.join(FIRST_REQUEST_SECONDS)


class _Relay:
    """Joins stdin and stdout to a bridge, and adds the notices for an editor."""

    def __init__(
        self, target: Target, agent: str, options: LinkOptions, say: Callable[[str], None]
    ) -> None:
        self.bridge = make_bridge(target, agent, self._deliver, options, say)
        self._target = target
        self._watching = False
        self._sent_early = 0  # bytes of stdin
        self._notices = Notices(target.name)
        self._notices_lock = threading.Lock()  # never held while blocked
        self._stdout_lock = threading.Lock()
        self._quit_once = threading.Lock()
        self._may_exit = threading.Event()

    def connect(self) -> None:
        """An `initialize` that has come by the end of the dial goes with the upgrade."""
        if not sys.stdin.isatty():
            first_read = _first_read()
            self._target.wait_for_connection()
            first_read.join(FIRST_READ_SECONDS)
            line, newline, _ = first_read.data.partition(b"\n")
            message = rpc.parse(line) if newline else None
            if message and message.method == "initialize":
                self._sent_early = len(line + newline)
                self._send(line + newline)
        self.bridge.start()

    def run(self) -> str | None:
        """Blocks until the bridge ends. Returns the reason, if the link was lost."""
        threading.Thread(target=self._read_stdin, daemon=True).start()
        if loss := self.bridge.wait():
            with self._notices_lock:
                farewell = self._notices.link_lost(loss)
            self._deliver(farewell)
            if farewell:  # Zed would replace the thread, and those words, with our exit code
                self._may_exit.wait()
        return loss

    def leave(self, *_: object) -> None:
        self._may_exit.set()
        if self._quit_once.acquire(blocking=False):
            threading.Thread(target=self.bridge.close, daemon=True).start()

    def _send(self, batch: bytes) -> None:
        with self._notices_lock:
            self._notices.client_sent(batch)
        self.bridge.send(batch)
        if self._notices.needs_new_bridge:
            self._may_exit.set()

    def _read_stdin(self) -> None:
        self._watch_if_editor()
        for batch in _batches(skip=self._sent_early):
            self._send(batch)
            self._watch_if_editor()
        self.leave()

    def _watch_if_editor(self) -> None:
        if self._notices.for_editor and not self._watching:
            self._watching = True
            threading.Thread(target=self._watch_connection, daemon=True).start()

    def _watch_connection(self) -> None:
        while True:
            time.sleep(WATCH_SECONDS)
            self._deliver(b"")

    def _deliver(self, data: bytes) -> None:
        with self._stdout_lock:
            if self._notices.for_editor:
                with self._notices_lock:
                    news = self._notices.connection(self.bridge.online, time.monotonic())
                    news += self._notices.login_needed(self.bridge.login_advice)
                    data = news + self._notices.to_client(data)
            try:
                _write_all(sys.stdout.fileno(), data)
            except OSError:
                self.leave()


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


class _FirstRead(threading.Thread):
    """Reads stdin once, while the bridge dials."""

    data = b""

    def run(self) -> None:
        self.data = _read(sys.stdin.fileno())


@cache
def _first_read() -> _FirstRead:
    reading = _FirstRead(daemon=True)
    reading.start()
    return reading


def _batches(skip: int = 0) -> Iterator[bytes]:
    """Whole lines from stdin, until it ends. Leaves out `skip` bytes of the first read."""
    splitter = LineSplitter()
    _first_read().join()
    chunk = _first_read().data
    while chunk:
        if whole := splitter.feed(chunk[skip:]):
            yield whole
        skip = 0
        chunk = _read(sys.stdin.fileno())
    yield splitter.finish()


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
