"""Runs an ACP `Follower` over a bridge, for a thread that can block.

Lines from the server, and whatever is posted from other threads, wait in one queue. `step` handles
them one at a time on the calling thread, so a subclass needs no locks.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from actp.acp.client import Call, Request, capabilities
from actp.acp.conversation import Change
from actp.acp.follower import Asked, Event, Follower, Withdrawn
from actp.acp.questions import Question
from actp.acp.shapes import Json
from actp.client.link import LinkOptions, make_bridge
from actp.client.target import Target
from actp.errors import ActpError

WAKE_SECONDS = 0.5  # Windows runs signal handlers only between waits


class BlockingFollower:
    """Subclasses decide what is shown and who answers, in the `on_` methods.

    Every method that waits raises ActpError if the link is lost.
    """

    def __init__(self, target: Target, agent: str, options: LinkOptions) -> None:
        self.follower = Follower()
        self.ended = False
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lines: deque[bytes] = deque()
        self._lock = threading.RLock()  # lets another thread cancel a prompt
        self._bridge = make_bridge(
            target,
            agent,
            partial(self.post, self._queue_lines),
            options,
            on_status=partial(self.post, self.on_status),
        )

    def connect(self) -> None:
        self._bridge.start()
        threading.Thread(target=self._watch_bridge, daemon=True).start()

    def close(self) -> None:
        """Send what is left, and tell the server that the client has quit."""
        self._flush()
        self._bridge.close()

    def initialize(
        self,
        client_name: str,
        *,
        forms: bool = False,
        refuses: bool = False,
        folders: Sequence[str] = (),
    ) -> None:
        """With `refuses`, the server must confirm that it makes the agent ask before it acts."""
        client = self.follower.client
        offered = capabilities(forms=forms, refuses=refuses, folders=folders)
        self.wait_for(client.initialize(client_name, offered)).result()
        if not client.agent.speaks_our_version:
            raise ActpError("the agent does not speak ACP version 1. Use it from an editor.")
        if refuses and not client.agent.upholds_refusals:
            raise ActpError(
                "this server cannot make the agent ask before it acts, so a refusal might not "
                "hold. Nothing was sent. Upgrade actp on the server, and run `actp restart` there."
            )

    def open(self, session_id: str | None, cwd: str, *, shared: bool = True) -> None:
        """Start a session, or join one. A joined session's history goes through `on_change`."""
        self.wait_for(self.follower.open(session_id, cwd, shared=shared)).result()

    def prompt(self, blocks: list[Json]) -> Call:
        with self._lock:
            return self.follower.prompt(blocks)

    def cancel_prompt(self, prompt: Call) -> None:
        """Safe to call from any thread."""
        with self._lock:
            self.follower.cancel_prompt(prompt)
            self._flush()

    def post(self, handler: Callable[..., None], *arguments: object) -> None:
        """Have `step` call the handler. Safe to call from any thread, and from a signal handler."""
        self._tasks.put(partial(handler, *arguments))

    def wait_for(self, call: Call) -> Call:
        while not call.done:
            self.step()
        return call

    def catch_up(self) -> None:
        """Handle what has arrived, without waiting for more."""
        while self._lines or not self._tasks.empty():
            self.step()

    def step(self) -> None:
        """Wait for something to happen, and handle it. Returns early after a reply."""
        self._flush()
        if not self._lines:
            self.before_waiting()
            try:
                task = self._tasks.get(timeout=WAKE_SECONDS)
            except queue.Empty:
                return
            with self._lock:
                task()
        with self._lock:
            self._read_lines()
        self._flush()

    def _read_lines(self) -> None:
        while self._lines:
            line = self._lines.popleft()
            events = self.follower.receive(line)
            self.on_received(line, events)
            for event in events:
                self._dispatch(event)
                if isinstance(event, Call):
                    return

    def _dispatch(self, event: Event) -> None:
        if isinstance(event, Change):
            self.on_change(event)
        elif isinstance(event, Asked):
            self.on_question(event.question)
        elif isinstance(event, Withdrawn):
            self.on_withdrawn(event.question)
        elif isinstance(event, Request) and self.follower.owns(event):
            # In another client's turn, our refusal could beat that client's answer.
            self.follower.client.refuse(event)

    def _flush(self) -> None:
        with self._lock:
            if data := self.follower.client.take_output():
                self._bridge.send(data)

    def _queue_lines(self, data: bytes) -> None:
        self._lines.extend(filter(None, data.split(b"\n")))

    def _watch_bridge(self) -> None:
        reason = self._bridge.wait() or "the link was closed"
        self.post(_fail, reason)
        self.ended = True

    def before_waiting(self) -> None:
        """Nothing is left to handle for now."""

    def on_status(self, text: str) -> None:
        """The bridge has news of the connection."""

    def on_received(self, line: bytes, events: list[Event]) -> None:
        """A line has arrived. Its events are handled next."""

    def on_change(self, change: Change) -> None:
        """The conversation has changed."""

    def on_question(self, question: Question) -> None:
        """The agent asks. The question may belong to another client's turn."""

    def on_withdrawn(self, question: Question) -> None:
        """The question needs no answer any more."""


def _fail(reason: str) -> None:
    raise ActpError(reason)
