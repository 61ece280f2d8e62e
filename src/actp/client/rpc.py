"""JSON-RPC over a bridge, for a program in a terminal.

Messages, typed lines and signals all become events on one queue, and are handled one at a time on
the main thread by `step`. So a subclass needs no locks.
"""

import itertools
import json
import os
import queue
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from actp.acp.conversation import Json, mapping, string
from actp.client.bridge import Bridge
from actp.client.paths import Paths
from actp.client.screen import YELLOW, Screen
from actp.client.target import Target
from actp.client.text import plain
from actp.errors import ActpError
from actp.wire.jsontext import value
from actp.wire.lines import READ_BYTES, LineSplitter, split

WAKE_SECONDS = 0.5  # Windows runs signal handlers only between waits
EXIT_INTERRUPTED = 128 + signal.SIGINT


class Leave(Exception):
    """Ends the program with this exit status, after saying bye to the server."""

    def __init__(self, status: int) -> None:
        self.status = status


class RpcClient:
    def __init__(self, target: Target, agent: str, screen: Screen, name: str, paths: Paths) -> None:
        self.screen = screen
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lines: deque[bytes] = deque()
        self._ids = itertools.count()
        self._waiting: dict[int, Callable[[Json], None]] = {}
        self._reading = False
        self._bridge = Bridge(
            target,
            agent,
            partial(self._post, self._receive),
            name=name,
            paths=paths,
            on_status=lambda text: self._post(screen.line, f"actp: {text}", YELLOW),
        )

    def run(self, main: Callable[[], int]) -> int:
        """Connect, run `main` and say bye. Raises ActpError if the link fails."""
        self._bridge.start()
        threading.Thread(target=self._watch_bridge, daemon=True).start()
        signal.signal(signal.SIGINT, lambda *_: self._post(self.on_interrupt))
        for name in ("SIGTERM", "SIGHUP"):
            if number := getattr(signal, name, None):
                signal.signal(number, lambda got, _: self._post(self.leave, 128 + got))
        try:
            try:
                return main()
            except Leave as leave:
                return leave.status
            finally:
                self.screen.end_line()
                self.screen.flush()
        except BrokenPipeError:  # as in `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        finally:
            self._bridge.close()

    def step(self) -> None:
        """Wait for one event and handle it. A reply ends the step, for its caller to act on."""
        if not self._lines:
            self.screen.flush()
            try:
                event = self._events.get(timeout=WAKE_SECONDS)
            except queue.Empty:
                return
            event()
        while self._lines:
            message = mapping(value(line := self._lines.popleft()))
            self.on_message(message, line)
            request_id = message.get("id")
            is_reply = "method" not in message and isinstance(request_id, int)
            if is_reply and request_id in self._waiting:
                self._waiting.pop(request_id)(message)
                return

    def send(self, **message: Any) -> None:
        self._bridge.send(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def request(self, method: str, params: Json, on_reply: Callable[[Json], None]) -> int:
        request_id = next(self._ids)
        self._waiting[request_id] = on_reply
        self.send(id=request_id, method=method, params=params)
        return request_id

    def call(self, method: str, params: Json) -> Json:
        """Make a request and handle events until its result comes. An error is an ActpError."""
        replies: list[Json] = []
        self.request(method, params, replies.append)
        while not replies:
            self.step()
        return result_of(replies[0])

    def read_lines(self, descriptor: int) -> None:
        """From now on, call `on_line` for each line read from `descriptor`."""
        if not self._reading:
            self._reading = True
            threading.Thread(target=self._read, args=(descriptor,), daemon=True).start()

    def leave(self, status: int) -> None:
        raise Leave(status)

    def on_message(self, message: Json, line: bytes) -> None:
        """Any message from the agent. Replies then go on to whoever asked."""

    def on_line(self, line: str | None) -> None:
        """A typed line, or None at the end of input."""

    def on_interrupt(self) -> None:
        self.leave(EXIT_INTERRUPTED)

    def _post(self, handler: Callable[..., None], *arguments: object) -> None:
        self._events.put(partial(handler, *arguments))

    def _receive(self, data: bytes) -> None:
        self._lines.extend(filter(None, data.split(b"\n")))

    def _watch_bridge(self) -> None:
        self._post(self._lost, self._bridge.wait() or "the link was closed")

    def _lost(self, reason: str) -> None:
        raise ActpError(plain(reason))

    def _read(self, descriptor: int) -> None:
        # Not sys.stdin: a thread that is blocked in it holds a lock that Python needs to exit.
        splitter = LineSplitter(
            sys.maxsize
        )  # the bridge refuses what is too long, naming the limit
        with suppress(OSError):  # the terminal has gone, which is an end of input too
            while chunk := os.read(descriptor, READ_BYTES):
                self._post_lines(splitter.feed(chunk))
        self._post_lines(splitter.finish())
        self._reading = False
        self._post(self.on_line, None)

    def _post_lines(self, data: bytes) -> None:
        for line in split(data):
            self._post(self.on_line, line.decode("utf-8-sig", "replace").strip())


def result_of(reply: Json) -> Json:
    """A reply's result. Its error becomes an ActpError that is safe to print."""
    if "error" not in reply:
        return mapping(reply.get("result"))
    error = mapping(reply["error"])
    message, data = string(error.get("message")) or "the agent failed", error.get("data")
    more = [string(mapping(data).get(key)).strip() for key in ("details", "message", "stderr")]
    parts = [message, *(text for text in (string(data), *more) if text not in message)]
    raise ActpError(plain("\n".join(parts)))
