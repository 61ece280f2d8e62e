"""The keeper: owns one agent's pipes, unacknowledged output, exit status and descendants.

It knows no ACP, and outlives the server. One runs for each agent process, so it uses the standard
library alone, and only the cheap parts of that.

Arguments: the path of its socket, the seconds that it waits for a server, the agent's LC_CTYPE,
then the agent's command. It prints READY once it listens. The agent inherits its folder and its
environment.
"""

from __future__ import annotations

import os
import select
import sys
import time

from actp.system.child import Child
from actp.system.memory import reuse_large_blocks
from actp.system.sockets import Listener
from actp.wire import keeper_frames as frames
from actp.wire.channel import WINDOW_BYTES, Channel
from actp.wire.lines import READ_BYTES, LineSplitter

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from collections.abc import Callable
    from typing import Any

ORPHAN_SECONDS = 600.0  # with no server for this long, the agent is stopped
CLOSE_GRACE_SECONDS = 3.0  # from closing stdin to TERM
TERM_GRACE_SECONDS = 2.0  # from TERM to KILL
KILL_AGAIN_SECONDS = 0.2  # a process may have forked since the last KILL
KILL_ROUNDS = 25  # then give up: a process of another user cannot be killed
BATCH_SECONDS = 0.001  # between the reads of a fast stream
STDERR_TAIL_BYTES = 8 << 10
READY = b"listening\n"
REMAINS_SUFFIX = ".remains"  # a file of the frames that no server came to read


class Keeper:
    def __init__(self, listener: Listener, child: Child, orphan_seconds: float) -> None:
        self.listener = listener
        self.child = child
        self.channel = Channel()
        self.splitter = LineSplitter()
        self.stderr_tail = b""
        self.to_agent = bytearray()
        self.orphan_seconds = orphan_seconds
        self.orphaned_at = time.monotonic() + orphan_seconds
        self.stop_at: float | None = None  # when the next signal is due
        self.signals_sent = 0
        self.finished = False  # the processes are gone, and all their output is in the channel
        self.released = False
        self.batching = False  # a fast stream is read on a timer, so that its lines share frames
        self.next_read_at = 0.0  # output that comes before this is a fast stream
        self.server: _socket.socket | None = None
        self.reader = frames.Reader(self.channel)
        self.to_server = bytearray()
        self.greeted = False
        self.exit_sent = False
        self.stdout = child.stdout.fileno()
        self.readers: dict[int, Callable[[], object]] = {
            listener.fileno(): self.accept,
            child.wake.fileno(): self.reap,
            child.stderr.fileno(): self.read_stderr,
            self.stdout: self.read_stdout,
        }

    def run(self) -> None:
        """Returns when the server has released us, or the agent is gone and so is the server."""
        while not self.released and not (self.finished and self.abandoned):
            self.wait()
            # The conditions are only an optimisation: they skip calls with nothing to do.
            if self.stop_at is not None or self.child.interrupted or not self.server:
                self.supervise()
            if self.channel.settled < self.channel.received or self.stop_at is not None:
                self.write_agent()
            self.write_server()

    @property
    def abandoned(self) -> bool:
        return not self.server and (self.child.interrupted or time.monotonic() >= self.orphaned_at)

    def wait(self) -> None:
        """Sleep until there is something to read or write, or a deadline; then do the reading."""
        channel = self.channel
        readers = self.readers
        due = None if self.server else self.orphaned_at
        if self.stop_at is not None and not self.finished:
            due = self.stop_at
        # Not reading is what makes the agent wait for a server that cannot keep up.
        many_frames = self.server and len(channel.flight) >= frames.WINDOW_FRAMES
        lagging = many_frames and channel.flight_bytes < READ_BYTES  # full ones cannot grow
        has_room = channel.outbox.size < WINDOW_BYTES and not (lagging or self.to_server)
        watched = list(readers)
        if self.stdout in readers and (self.batching or not has_room):
            watched.remove(self.stdout)
            due = self.next_read_at if has_room else due
        writers: list[Any] = [self.child.stdin] if self.to_agent else []
        if self.to_server:
            writers.append(self.server)
        timeout = None if due is None else max(0.0, due - time.monotonic())
        for source in select.select(watched, writers, [], timeout)[0]:
            if read := readers.get(source):
                read()
        if self.batching and has_room and time.monotonic() >= self.next_read_at:
            self.batching = self.read_stdout() and self.batching

    def close(self, source: Any) -> None:
        self.readers.pop(source.fileno(), None)
        source.close()

    # The agent

    def read_stdout(self) -> bool:
        chunk = self.child.stdout.read(READ_BYTES)
        if chunk == b"":
            self.close(self.child.stdout)
            self.stop()
        elif chunk and (whole := self.splitter.feed(chunk)):
            self.channel.queue(whole)
            now = time.monotonic()
            fast = self.batching or now < self.next_read_at
            self.batching = fast and len(chunk) < READ_BYTES // 2
            self.next_read_at = now + BATCH_SECONDS
        return bool(chunk)

    def read_stderr(self) -> bool:
        chunk = self.child.stderr.read(READ_BYTES)
        if chunk == b"":
            self.close(self.child.stderr)
        self.stderr_tail = (self.stderr_tail + (chunk or b""))[-STDERR_TAIL_BYTES:]
        return bool(chunk)

    def write_agent(self) -> None:
        stdin = self.child.stdin
        try:
            if self.to_agent:
                del self.to_agent[: stdin.write(self.to_agent) or 0]
        except (OSError, ValueError):
            self.to_agent.clear()  # the agent reads no more; its exit will fail these requests
        if not self.to_agent:
            self.channel.settle()  # acking late lets the server's window bound our memory
            if self.stop_at is not None:
                stdin.close()

    def reap(self) -> None:
        self.child.wake.read(READ_BYTES)
        self.child.reap()
        if self.child.exit_code is not None and not self.signals_sent:
            self.stop_at = 0.0

    def stop(self) -> None:
        if self.stop_at is None:
            self.stop_at = time.monotonic() + CLOSE_GRACE_SECONDS

    def supervise(self) -> None:
        """Send the signal that is due, and once the processes are gone, take their last output."""
        child = self.child
        if child.interrupted or self.abandoned:
            self.stop()
        if self.stop_at is None or self.finished:
            return
        if not child.gone and time.monotonic() >= self.stop_at:
            child.end_all(force=self.signals_sent > 0)
            pause = KILL_AGAIN_SECONDS if self.signals_sent else TERM_GRACE_SECONDS
            self.stop_at = time.monotonic() + pause
            self.signals_sent += 1
        if child.gone or self.signals_sent > KILL_ROUNDS:
            self.drain(child.stdout, self.read_stdout)
            self.drain(child.stderr, self.read_stderr)
            if last := self.splitter.finish():
                self.channel.queue(last)
            self.finished = True
            self.batching = False

    def drain(self, pipe: Any, read: Callable[[], bool]) -> None:
        """Reads what is left in one of the agent's pipes, and closes it."""
        while not pipe.closed and read():
            pass
        if not pipe.closed:
            self.close(pipe)

    def exit_frame(self) -> bytes:
        code = -1 if self.child.exit_code is None else self.child.exit_code
        return frames.exited(code, self.stderr_tail)

    # The server

    def accept(self) -> None:
        if server := self.listener.accept():
            self.drop_server()
            self.server = server
            self.readers[server.fileno()] = self.read_server
            self.to_server += frames.hello(self.channel)

    def drop_server(self) -> None:
        if self.server:
            self.close(self.server)
        self.server = None
        self.reader = frames.Reader(self.channel)
        self.to_server.clear()
        self.greeted = False
        self.exit_sent = False
        self.orphaned_at = time.monotonic() + self.orphan_seconds

    def read_server(self) -> None:
        try:
            data = self.server.recv(READ_BYTES) if self.server else b""
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        if not data:
            return self.drop_server()
        lines, others = self.reader.feed(data)
        if lines:
            self.to_agent += lines
            # The agent's answer must not wait for a batch.
            self.batching = False
            self.next_read_at = 0.0
        for kind, _, _ in others:
            self.greeted |= kind == frames.HELLO
            self.released |= kind == frames.RELEASE
            if kind == frames.STOP:
                self.stop()
        return None

    def write_server(self) -> None:
        if self.greeted:
            self.to_server += frames.outgoing(self.channel)
            if self.finished and not self.exit_sent and self.channel.sent == self.channel.queued:
                self.to_server += self.exit_frame()
                self.exit_sent = True
        try:
            if self.server and self.to_server:
                del self.to_server[: self.server.send(self.to_server)]
        except BlockingIOError:
            pass
        except OSError:
            self.drop_server()

    def remains(self) -> bytes:
        """The frames that a server would have read, had one come."""
        self.channel.rewind(0)
        parts = []
        while part := frames.outgoing(self.channel):
            parts.append(part)
            self.channel.acknowledge(self.channel.sent)
        return b"".join([*parts, self.exit_frame()])


def _write_remains(path: str, remains: bytes) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)
    with open(os.open(path + REMAINS_SUFFIX, flags, 0o600), "wb") as file:
        file.write(remains)


def main() -> None:
    path, orphan_seconds, locale, *argv = sys.argv[1:]
    os.environ.pop("LC_CTYPE", None)  # which Python sets in a C locale
    if locale:
        os.environ["LC_CTYPE"] = locale
    listener = Listener(path)
    try:
        try:
            child = Child(argv)
        except OSError as error:
            reason = f"cannot run {argv[0]}: {error.strerror}".encode(errors="replace")
            return _write_remains(path, frames.exited(frames.CANNOT_RUN, reason))
        try:  # noqa: SIM105 - contextlib is too heavy for a keeper
            os.write(1, READY)
        except OSError:  # the server has died meanwhile, and the next one adopts us
            pass
        quiet = os.open(os.devnull, os.O_WRONLY)
        os.dup2(quiet, 1)
        os.dup2(quiet, 2)
        reuse_large_blocks()
        keeper = Keeper(listener, child, float(orphan_seconds))
        keeper.run()
        if not keeper.released:
            _write_remains(path, keeper.remains())
    finally:
        os.unlink(path)
    return None
