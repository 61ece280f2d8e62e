"""One step of the server: take lines, decide, commit all at once, then send and ack.

Callers feed the engine or act on its `board`, then call `commit`. Lines reach a channel, and
commands reach the caller, only once the journal holds them; so a crash at any moment leaves each
step either whole or never taken.
"""

from collections import Counter

from actp.core import events, from_agent, from_client, lifecycle, timers
from actp.core.board import Board
from actp.core.effects import CloseLink, Command, Output, Replay, StopRun
from actp.core.policy import Rules
from actp.core.records import Link, Run
from actp.server import pruning
from actp.store.journal import JournalOutbox, Unwritable, encode_record
from actp.store.steps import LONG_BYTES, Step, StepJournal
from actp.wire import lines
from actp.wire.channel import Channel

MAX_OPEN_REQUESTS = 10_000  # on one run
PRUNE_EVERY_SECONDS = 20.0

_ENDS = Link, Run  # the records that have a channel


class Engine:
    def __init__(self, journal: StepJournal, rules: Rules, now: float, boot: str) -> None:
        """Read the journal and recover. Raises Damaged or Unwritable."""
        self.journal = journal
        self.power_cut = journal.facts().get("running_on", "") not in ("", boot)
        if self.power_cut:
            journal.check()
        journal.recover()
        last_id = int(str(journal.facts().get("reserved_id", 0)))
        records = [*journal.records(), *journal.sessions_in_use()]
        self.board = Board(rules, journal, records, last_id)
        self.board.now = now
        self._prune_at = now
        self.channels: dict[int, Channel] = {}
        self.stalled = ""  # why the journal cannot be written, while it cannot
        # By channel: lines that it has accepted, and that wait to be given to `receive`.
        self.unrouted: dict[int, lines.LineQueue] = {}
        self._tidy_due = False
        self._sources: dict[int, Channel] = {}  # of the lines in the open step
        self._replayed: dict[int, int] = {}  # bytes of a backlog that take no space of their own
        for id, record in (self.board.links | self.board.runs).items():
            if record.state != "left":
                self._open_channel(id)
        with journal:
            journal.put_fact("running_on", boot)
        journal.sync()
        timers.recover(self.board, power_cut=self.power_cut)

    def close(self) -> None:
        """Mark the journal as whole, whatever happens to the machine next."""
        try:
            if not self.stalled:
                self.journal.fold()
                with self.journal:
                    self.journal.put_fact("running_on", "")
        finally:
            self.journal.close()

    def _open_channel(self, id: int) -> None:
        at = self.journal.stored_position(id)
        outbox = JournalOutbox(self.journal, id)
        self.channels[id] = Channel(outbox, received=at.received, queued=at.queued, acked=at.acked)

    def backlog_bytes(self, id: int) -> int:
        """What waits on the disk for a link or a run, as of the last tick."""
        return self.journal.stored_position(id).stored if id in self.channels else 0

    def receive(self, source: Link | Run, data: bytes) -> None:
        """Lines that the channel of `source` has accepted."""
        if channel := self.channels.get(source.id):
            self._sources[source.id] = channel
        if isinstance(source, Link):
            from_client.receive(self.board, source, data)
        else:
            from_agent.receive(self.board, source, data)

    def commit(self) -> tuple[set[int], list[Command | events.Event]]:
        """End the step. Gives the channels that have something to send, and the commands.

        If the journal cannot be written the step stays open, and `stalled` says why: feed the
        engine no more lines until a later call succeeds. Stopping and closing go ahead regardless.
        Raises Damaged.
        """
        board = self.board
        if board.woken:
            from_client.release(board)
        if self.journal.damage:
            raise self.journal.damage
        touched: set[int] = set()
        try:
            if self._sources or board.outputs or board.changed:
                touched = self._write()
            if self._tidy_due:
                touched |= self._tidy()
        except Unwritable as error:
            self.stalled = str(error)
            urgent = [c for c in board.commands if isinstance(c, StopRun | CloseLink)]
            board.commands = [c for c in board.commands if c not in urgent]
            return touched, list(urgent)
        self.stalled = ""
        commands = board.commands
        board.commands = []
        return touched, commands

    def _write(self) -> set[int]:
        # Nothing in memory changes before the commit, so that a failed one can be tried again.
        board = self.board
        step = Step(board.now, board.last_id, {}, {}, board.outputs, usage=tuple(board.usage))
        loggable = not self.stalled
        for id, channel in self._sources.items():
            step.positions[id] = channel.received - self._unrouted_count(id), channel.acked
        for id, record in board.changed.items():
            step.records[id] = None if record is None else encode_record(record)
            if id in self.channels or isinstance(record, _ENDS):
                loggable &= id in self.channels and id in board.runs  # a run that goes on
        if loggable and self._suits_the_log(step):
            self.journal.append(step)
        else:
            self._fold(step)
        for id, channel in self._sources.items():
            channel.settle()
            channel.settled = step.positions[id][0]
        board.committed()
        board.usage.clear()
        self._sources = {}
        return self._queue(step)

    def _suits_the_log(self, step: Step) -> bool:
        """An agent's long batch goes straight to the tables, so that a stream is not written twice.
        A client's is a prompt with an image, which should not wait for them."""
        longest = 0
        for item in step.outputs:
            if not isinstance(item, Output):
                return False
            longest = max(longest, sum(map(len, item.lines)))
        if longest < LONG_BYTES:
            return True
        from_clients = self.board.runs.keys().isdisjoint(self._sources)
        return from_clients and self.journal.has_room_for(longest)

    def _unrouted_count(self, id: int) -> int:
        return self.unrouted[id].count if id in self.unrouted else 0

    def _queue(self, step: Step) -> set[int]:
        """Give a committed step's lines to their channels. Gives those channels."""
        channels = self.channels
        touched = set()
        for item in step.outputs:
            data = lines.join(item.lines) if item.channels and isinstance(item, Output) else b""
            for id in item.channels:
                if to := channels.get(id):
                    touched.add(id)
                    if isinstance(item, Output):
                        to.queue(data, len(item.lines))
                    elif isinstance(item, Replay):
                        to.queued += item.count
                        self._replayed[id] = max(self._replayed.get(id, 0), item.size)
        return touched

    def _fold(self, step: Step) -> None:
        """Commit a step that is large, or that may open and close channels."""
        board = self.board
        for id, record in board.changed.items():
            if isinstance(record, _ENDS) and record.state != "left" and id not in self.channels:
                self._open_channel(id)
        named = {id for item in step.outputs for id in item.channels}
        for id in named | (board.changed.keys() & self.channels.keys()):
            end = board.links.get(id) or board.runs.get(id)
            if end is None or end.state == "left":
                step.closed += (id,)
        self.journal.fold(step)
        for id in step.closed:
            self.channels.pop(id, None)
            self._replayed.pop(id, None)

    def sent(self, id: int) -> None:
        """The caller has sent what it could of this step's lines. The rest can wait on the disk,
        unless they are only in the log."""
        if not self.journal.unfolded.count and id in self.channels:
            self.channels[id].outbox.clear()

    # By the clock

    def tick(self) -> None:
        board = self.board
        for link in list(board.links.values()):
            channel = self.channels.get(link.id) if link.ended else None
            if channel and channel.acked == channel.queued:
                lifecycle.leave(board, link, "agent_exited", link.ended)
        timers.tick(board)
        self._tidy_due = True

    def _tidy(self) -> set[int]:
        """Fold the log, delete what is acknowledged or old, and see what is over a limit."""
        board = self.board
        journal = self.journal
        moved = {
            id: (channel.settled, channel.acked)
            for id, channel in self.channels.items()
            if channel.acked > journal.stored_position(id).acked
        }
        if moved or journal.unfolded.count:
            journal.fold(Step(board.now, board.last_id, moved, {}, []))
        board.evict()
        for id in self.channels:
            self.sent(id)
        if board.now >= self._prune_at:
            more = pruning.prune(board, journal)
            self._prune_at = board.now + (0 if more else PRUNE_EVERY_SECONDS)
        self._limit_backlogs()
        touched = self._write() if board.changed else set()
        self._tidy_due = False
        return touched

    def _limit_backlogs(self) -> None:
        board = self.board
        limit = board.rules.server.spool_limit
        counts = Counter(request.run for request in board.requests.values())
        board.clogged = {run for run, count in counts.items() if count > MAX_OPEN_REQUESTS}
        self._replayed = {k: min(v, self.backlog_bytes(k)) for k, v in self._replayed.items() if v}
        for id, channel in self.channels.items():
            if self.backlog_bytes(id) - self._replayed.get(id, 0) - channel.flight_bytes <= limit:
                continue
            if id in board.runs:
                board.clogged.add(id)
            else:
                reason = (
                    f"more than spool_limit ({limit:,} bytes) of output waited for this client. "
                    "Connect again and load the session."
                )
                lifecycle.leave(board, board.links[id], "spool_full", reason)
