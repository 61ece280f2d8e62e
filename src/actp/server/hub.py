"""Runs the engine on the event loop: feeds it, commits, and lets each port send."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol, TypeVar

from actp.config.tokens import Token
from actp.core import events, idling, lifecycle, timers
from actp.core.board import Board
from actp.core.effects import CloseLink, Command, InspectRun, LookUpFolders, StartRun, StopRun
from actp.core.folders import Found
from actp.core.policy import Rules
from actp.core.records import Link, Run
from actp.errors import Refused
from actp.server import paths
from actp.server.engine import Engine
from actp.store.journal import Damaged, Unwritable
from actp.system.background_work import commands_left_running
from actp.wire import lines
from actp.wire.channel import Batch, Channel
from actp.wire.connection import TICK_SECONDS

log = logging.getLogger(__name__)

SLEEP_GAP_SECONDS = 10.0  # with no tick for this long, the machine slept or its clock was set
SYNC_SECONDS = 0.5  # between syncs of a journal that is being written
ROUTING_SECONDS = 0.01  # of one turn of the event loop; further lines wait for later turns
# The clock is read after each slice. An agent's are longer, since its updates are routed in bulk.
SLICE_BYTES = {Link: 256, Run: 64 << 10}

T = TypeVar("T")


class Port(Protocol):
    """The socket of a link or a run."""

    def flush(self) -> None:
        """Send what the channel allows."""

    def tick(self) -> None: ...

    def pause(self, paused: bool) -> None:
        """Stop or go on reading."""

    def end(self, code: str, message: str) -> None:
        """Close a link's socket, or stop a run's agent."""


def _plain_look_up(token: str, wanted: Iterable[str]) -> Mapping[str, Found]:
    return paths.look_up(wanted)


class Hub:
    def __init__(self, engine: Engine, clock: Callable[[], float] = time.time) -> None:
        self.engine = engine
        self.board = engine.board
        self.ports: dict[int, Port] = {}
        self.listeners: list[Callable[[events.Event], None]] = []
        self.start_run: Callable[[Run], None] = lambda run: None
        # Takes a token's name and paths. Blocks.
        self.look_up: Callable[[str, Iterable[str]], Mapping[str, Found]] = _plain_look_up
        self.writable = asyncio.Event()  # clear while the engine is stalled
        self.writable.set()
        self._clock = clock
        self._closed = False
        self._loop = asyncio.get_running_loop()
        self._sources: set[int] = set()  # of the lines in the open step
        self._after_routing: dict[int, list[Callable[[], object]]] = {}  # by source
        self._routing_due = False
        self._lookups = paths.LookupQueue()
        self.damage: asyncio.Future[Damaged] = self._loop.create_future()

    @property
    def rules(self) -> Rules:
        return self.board.rules

    def channel(self, end: Link | Run) -> Channel:
        return self.engine.channels[end.id]

    def close(self) -> None:
        """Whatever happens from here on is neither committed nor acknowledged."""
        self._closed = True
        self.ports.clear()
        self.engine.close()

    @contextmanager
    def step(self) -> Iterator[Board]:
        """Change the board, then commit and send. Must not span an `await`.

        An exception takes back all that was done inside the `with`.
        """
        self._read_clock()
        savepoint = self.board.savepoint()
        try:
            yield self.board
        except BaseException:
            self.board.roll_back(savepoint)
            raise
        finally:
            self._commit()

    def _read_clock(self) -> None:
        now = self._clock()
        gap = now - self.board.now
        self.board.now = now
        if abs(gap) > SLEEP_GAP_SECONDS:
            timers.skip(self.board, gap)

    def receive(self, link: Link, data: bytes) -> None:
        """Whole lines from a client whose protocol does not number them. Commits at once, so it
        is for a few lines, and never follows `receive_soon` on the same link."""
        channel = self.engine.channels.get(link.id)
        if channel is not None:
            batch = Batch(channel.received + 1, lines.count(data), data)
            with self.step():
                self.engine.receive(link, channel.accept(batch))

    def receive_soon(self, source: Link | Run, data: bytes) -> None:
        """Lines that the channel of `source` has accepted. All that is read in one turn of the
        event loop shares a commit.

        Those that take too long to route wait for later turns, unacknowledged, with the port of
        `source` paused. So a flood delays only its sender.
        """
        self._read_clock()
        if not self._sources:
            self._loop.call_soon(self._commit)
        self._sources.add(source.id)
        size = SLICE_BYTES[type(source)]
        at = 0
        while source.id not in self.engine.unrouted and (not at or self._has_time()):
            some, at = lines.next_lines(data, at, size)
            self.engine.receive(source, some)
            if at == len(data):
                return
        self.engine.unrouted.setdefault(source.id, lines.LineQueue()).add(data[at:])
        self._regulate(source.id)
        self._route_later()

    def _has_time(self) -> bool:
        return abs(self._clock() - self.board.now) < ROUTING_SECONDS

    def _route_later(self) -> None:
        if self.engine.unrouted and not self._routing_due:
            self._routing_due = True
            self._loop.call_soon(self._route_waiting_lines)

    def _route_waiting_lines(self) -> None:
        """Gives one source its turn, and puts it last."""
        self._routing_due = False
        unrouted = self.engine.unrouted
        if self._closed or self.damage.done() or self.engine.stalled:
            return
        id = next(iter(unrouted))
        waiting = unrouted[id] = unrouted.pop(id)
        source = self.board.links.get(id) or self.board.runs.get(id)
        if source is None or id not in self.engine.channels:
            waiting = lines.LineQueue()  # it has ended
        self._read_clock()
        self._sources.add(id)
        while source and waiting.count:
            self.engine.receive(source, waiting.take(SLICE_BYTES[type(source)]))
            if not self._has_time():
                break
        if not waiting.count:
            del unrouted[id]
        self._commit()
        self._regulate(id)
        if not waiting.count:
            for action in self._after_routing.pop(id, ()):
                action()
        self._route_later()

    def _regulate(self, id: int) -> None:
        if port := self.ports.get(id):
            port.pause(bool(self.engine.stalled) or id in self.engine.unrouted)

    def _when_routed(self, source: Link | Run, action: Callable[[], object]) -> None:
        if source.id in self.engine.unrouted:
            self._after_routing.setdefault(source.id, []).append(action)
        else:
            action()

    async def routed(self, source: Link | Run) -> None:
        """Waits until all that `source` has sent is routed."""
        done = asyncio.Event()
        self._when_routed(source, done.set)
        await done.wait()

    def _commit(self) -> None:
        if self._closed or self.damage.done():
            return
        sources = self._sources
        self._sources = set()
        try:
            touched, commands = self.engine.commit()
        except Damaged as error:
            self.damage.set_result(error)
            return
        if bool(self.engine.stalled) == self.writable.is_set():  # the two disagree
            self._stall_changed()
        channels = self.engine.channels
        for id in touched:
            self.flush(id)
            self.engine.sent(id)
        for command in commands:
            self._carry_out(command)
        for id in sources:  # last: an ack can wait for the messages
            if (channel := channels.get(id)) and (channel.ack_due or channel.sent < channel.queued):
                self.flush(id)

    def flush(self, id: int) -> None:
        if (port := self.ports.get(id)) and id in self.engine.channels:
            try:  # as `reading` does, without the cost of a context manager on every message
                port.flush()
            except (Damaged, Unwritable) as error:
                self._cannot_read(error)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around whatever may read the journal."""
        try:
            yield
        except (Damaged, Unwritable) as error:
            self._cannot_read(error)

    def _cannot_read(self, error: Damaged | Unwritable) -> None:
        if isinstance(error, Unwritable):
            log.error("cannot read the journal, and will try again: %s", error)
        elif not self.damage.done():
            self.damage.set_result(error)

    def _stall_changed(self) -> None:
        if self.engine.stalled:
            log.error("%s", self.problem)
            self.writable.clear()
        else:
            log.info("the journal can be written again")
            self.writable.set()
        for id in list(self.ports):
            self._regulate(id)
        self._route_later()

    @property
    def problem(self) -> str:
        return self.engine.stalled and (
            f"cannot write the journal in {self.board.rules.server.state_dir} "
            f"({self.engine.stalled}). Agents wait, and nothing is lost: free some space."
        )

    def _carry_out(self, command: Command | events.Event) -> None:
        match command:
            case StartRun(run):
                self.start_run(run)
            case StopRun(run) if run.id in self.ports:
                self.ports[run.id].end("", run.stop_reason)
            case CloseLink(link, code, message) if link.id in self.ports:
                self.ports.pop(link.id).end(code, message)
            case LookUpFolders(waiter, wanted):
                token = self._token_of(waiter)
                self._lookups.add(paths.Lookup(token, tuple(wanted), waiter))
                self._start_lookups(token)
            case InspectRun(run):
                inspect = partial(commands_left_running, run.keeper_pid, run.prompted_at)
                self.in_thread(inspect, partial(self.inspected, run, self.board.now))
            case events.Event():
                for listener in self.listeners:
                    try:
                        listener(command)
                    except Exception:
                        log.exception("a listener failed on %s", type(command).__name__)

    def in_thread(self, work: Callable[[], T], done: Callable[[T], None]) -> None:
        """In a daemon thread of its own: one that hangs must delay neither another nor the exit."""

        def finish(result: T) -> None:
            if not self._closed:
                done(result)

        def run() -> None:
            result = work()
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(finish, result)

        threading.Thread(target=run, daemon=True).start()

    def _token_of(self, waiter: int) -> str:
        record = self.board.held.get(waiter) or self.board.requests.get(waiter)
        link = self.board.links.get(record.link) if record else None
        return link.token if link else ""

    def _is_waiting(self, waiter: int) -> bool:
        return waiter in self.board.held or waiter in self.board.requests

    def _start_lookups(self, token: str) -> None:
        for lookup in self._lookups.take_ready(token, self._is_waiting):
            self.in_thread(
                partial(self.look_up, token, lookup.paths), partial(self._looked_up, lookup)
            )

    def _looked_up(self, lookup: paths.Lookup, found: Mapping[str, Found]) -> None:
        self._lookups.finish(lookup)
        self.folders_found(lookup.waiter, found)
        self._start_lookups(lookup.token)

    def folders_found(self, waiter: int, found: Mapping[str, Found]) -> None:
        with self.step() as board:
            lifecycle.folders_found(board, waiter, found)

    def inspected(self, run: Run, started_at: float, commands: list[str]) -> None:
        with self.step() as board:
            idling.inspected(board, run, commands, started_at)

    def tick(self) -> None:
        with self.step():
            self.engine.tick()
        for port in list(self.ports.values()):
            with self.reading():
                port.tick()

    async def keep_time(self) -> None:
        while True:
            self.tick()
            await asyncio.sleep(TICK_SECONDS)

    async def fsync_periodically(self) -> None:
        """Sync from another thread, so that a checkpoint finds little to wait for."""
        journal = self.engine.journal
        commits = 0
        while True:
            await asyncio.sleep(SYNC_SECONDS)
            if commits != journal.commits:
                commits = journal.commits
                await asyncio.to_thread(journal.sync_log)
            elif not journal.synced:
                with self.reading():
                    journal.sync()  # now, while nothing waits for it

    # Links

    def _require_writable(self) -> None:
        if self.engine.stalled:
            raise Refused(503, "disk_full", f"{self.board.rules.host} {self.problem}")

    def open_link(self, caller: lifecycle.Caller) -> Link:
        """A new, attached link. Give it a port before the next `await`. Raises Refused."""
        self._require_writable()
        with self.step() as board:
            link = lifecycle.open_link(board, caller)
        if self.engine.stalled:
            lifecycle.leave(self.board, link)
        self._require_writable()
        return link

    def resume_link(self, token: Token, agent: str, secret: str, their_ack: int) -> Link:
        """Attach a link again, closing its older socket. Raises Refused."""
        link = next((k for k in self.board.links.values() if k.secret == secret), None)
        if link and link.token != token.name:
            raise Refused(409, "wrong_token", "this link was opened with another token")
        if link is None or link.agent != agent or link.state == "left" or not link.resumable:
            reason = link.ended if link and link.ended else "the server no longer has this link"
            raise Refused(410, "link_gone", reason)
        self._require_writable()
        if not self.engine.channels[link.id].can_resume_from(their_ack):
            raise Refused(410, "link_gone", f"the link cannot go on from message {their_ack}")
        if older := self.ports.pop(link.id, None):
            older.end("replaced", "a newer socket took this link")
        was_safe = not link.maybe_unsynced
        with self.step() as board:
            lifecycle.attach(board, link)
        if was_safe:
            with self.reading():
                self.engine.journal.sync()  # so that a power cut is known to have hit this link
        return link

    def detach(self, link: Link, port: Port | None) -> None:
        """The socket of `port` is lost. Does nothing if another has taken its place."""
        if self.ports.get(link.id) is port:
            self.ports.pop(link.id, None)
            if link.resumable:
                self._change(lifecycle.detach, link)
            else:  # it quits, after all that it sent
                self._when_routed(link, partial(self._change, lifecycle.detach, link))

    def leave(self, link: Link) -> None:
        """The client has quit, after all that it sent."""
        self._when_routed(link, partial(self._change, lifecycle.leave, link))

    def _change(self, change: Callable[[Board, Link], None], link: Link) -> None:
        with self.step() as board:
            change(board, link)
