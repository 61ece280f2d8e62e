"""One step of the server: take lines, decide, commit in one transaction, then send and ack.

Callers feed the engine or act on its `board`, then call `commit`. Lines reach a channel, and
commands reach the caller, only once the journal holds them; so a crash at any moment leaves each
step either whole or never taken.
"""

from collections import Counter

from actp.core import from_agent, from_client, lifecycle
from actp.core.board import Board
from actp.core.journal import Journal, Unwritable
from actp.core.policy import Rules
from actp.core.records import (
    CloseLink,
    Command,
    Erase,
    Link,
    Output,
    Replay,
    Run,
    Session,
    StopRun,
)
from actp.wire import lines
from actp.wire.channel import Batch, Channel, Outbox

MAX_OPEN_REQUESTS = 10_000  # on one run
ID_BLOCK = 1000  # ids are reserved this many at a time, to spare most steps a write
PRUNE_EVERY_SECONDS = 20.0
PRUNE_BYTES = 16 << 20  # in one step, and from 20 sessions at most


class JournalOutbox(Outbox):
    """The latest step's lines from memory, and any others from the journal."""

    def __init__(self, journal: Journal, channel: int, stored: int, trimmed: int) -> None:
        super().__init__()
        self.stored = stored  # bytes
        self.replayed = 0  # bytes of those that are a replay, which takes no space of its own
        self.trimmed = trimmed  # the last line deleted
        self._journal = journal
        self._channel = channel

    def read(self, seq: int) -> Batch:
        cached = super().read(seq) if self.size else None
        if cached and cached.seq <= seq <= cached.last:
            return cached
        return self._journal.read(self._channel, seq)


class Engine:
    def __init__(self, journal: Journal, rules: Rules, now: float, boot: str) -> None:
        """Read the journal and recover. Raises Damaged or Unwritable."""
        self.journal = journal
        facts = journal.facts()
        self.power_cut = facts.get("running_on", "") not in ("", boot)
        if self.power_cut:
            journal.check()
        self._reserved = int(str(facts.get("reserved_id", 0)))
        self.board = Board(rules, journal.records(), self._reserved)
        self.board.now = now
        self.channels: dict[int, Channel] = {}
        self.outboxes: dict[int, JournalOutbox] = {}
        self.stalled = ""  # why the journal cannot be written, while it cannot
        self._received: set[int] = set()
        self._prune_at = now
        self._trimming = False
        for id, record in (self.board.links | self.board.runs).items():
            if record.state != "left":
                self._open_channel(id)
        with journal:
            journal.put_fact("running_on", boot)
        journal.sync()
        lifecycle.recover(self.board, power_cut=self.power_cut)

    def close(self) -> None:
        """Mark the journal as whole, whatever happens to the machine next."""
        try:
            if not self.stalled:
                with self.journal:
                    self.journal.put_fact("running_on", "")
        finally:
            self.journal.close()

    def _open_channel(self, id: int) -> None:
        received, acked, queued, stored = self.journal.position(id)
        self.outboxes[id] = outbox = JournalOutbox(self.journal, id, stored, 0)
        self.channels[id] = Channel(outbox, received=received, queued=queued, acked=acked)

    def receive(self, source: Link | Run, data: bytes) -> None:
        """Lines that the channel of `source` has accepted."""
        self._received.add(source.id)
        if isinstance(source, Link):
            from_client.receive(self.board, source, data)
        else:
            from_agent.receive(self.board, source, data)

    def tick(self) -> None:
        board = self.board
        for link in list(board.links.values()):
            channel = self.channels.get(link.id) if link.ended else None
            if channel and channel.acked == channel.queued:
                lifecycle.leave(board, link, "agent_exited", link.ended)
        lifecycle.tick(board)
        self._trimming = True

    def _limit_backlogs(self) -> None:
        """Just after a trim, when the outboxes hold only what really waits."""
        board, limit = self.board, self.board.rules.server.spool_limit
        counts = Counter(request.run for request in board.requests.values())
        board.clogged = {run for run, count in counts.items() if count > MAX_OPEN_REQUESTS}
        for id, outbox in self.outboxes.items():
            outbox.replayed = min(outbox.replayed, outbox.stored)
            if outbox.stored - outbox.replayed - self.channels[id].flight_bytes <= limit:
                continue
            if id in board.runs:
                board.clogged.add(id)
            else:
                reason = (
                    f"more than spool_limit ({limit:,} bytes) of output waited for this client. "
                    "Connect again and load the session."
                )
                lifecycle.leave(board, board.links[id], "spool_full", reason)

    def _owes_trim(self, id: int) -> bool:
        return self.channels[id].acked > self.outboxes[id].trimmed

    def commit(self) -> tuple[set[int], list[Command]]:
        """End the step. Gives the channels that have something to send, and the commands.

        If the journal cannot be written the step stays open, and `stalled` says why: feed the
        engine no more lines until a later call succeeds. Stopping and closing go ahead regardless.
        Raises Damaged.
        """
        board = self.board
        from_client.release(board)
        pruning = self._trimming and board.now >= self._prune_at
        trims = [id for id in self.channels if self._owes_trim(id)] if self._trimming else []
        touched: set[int] = set()
        trimming, self._trimming = self._trimming, False
        if board.changed or board.outputs or self._received or trims or pruning:
            try:
                touched = self._write(trims, pruning)
            except Unwritable as error:
                self.stalled = str(error)
                urgent = [c for c in board.commands if isinstance(c, StopRun | CloseLink)]
                board.commands = [c for c in board.commands if c not in urgent]
                return set(), list(urgent)
        self.stalled = ""
        if trimming:
            self._limit_backlogs()
            if board.changed:
                more, commands = self.commit()
                return touched | more, commands
        commands, board.commands = board.commands, []
        return touched, commands

    def _write(self, trims: list[int], pruning: bool) -> set[int]:
        board, journal, channels = self.board, self.journal, self.channels
        closed = []
        for id, record in board.changed.items():
            if not isinstance(record, Link | Run) or record.state == "left":
                if id in channels:
                    closed.append(id)
            elif id not in channels:
                self._open_channel(id)
        # Nothing in memory changes before the commit, so that a failed one can be tried again.
        with journal:
            if pruning:
                self._prune()
            added = self._put_outputs(closed)
            freed = {id: journal.trim(id, channels[id].acked) for id in trims}
            for id in self._received.union(trims).intersection(channels):
                journal.put_position(id, channels[id].received, channels[id].acked)
            for id, record in board.changed.items():
                journal.put_record(id, record)
            for id in closed:
                journal.drop_channel(id)
            if board.last_id > self._reserved:
                journal.put_fact("reserved_id", board.last_id + ID_BLOCK)
        if board.last_id > self._reserved:
            self._reserved = board.last_id + ID_BLOCK
        for id, batch, size in added:
            channels[id].queued = batch.last
            self.outboxes[id].stored += size
            if batch.data:
                self.outboxes[id].add(batch)
            else:
                self.outboxes[id].replayed = max(self.outboxes[id].replayed, size)
        for id, size in freed.items():
            self.outboxes[id].stored -= size
            self.outboxes[id].trimmed = channels[id].acked
        for id in self._received.intersection(channels):
            channels[id].settle()
        for id in closed:
            del channels[id], self.outboxes[id]
        board.changed.clear()
        board.outputs.clear()
        self._received.clear()
        return {id for id, _, _ in added}

    def _put_outputs(self, closed: list[int]) -> list[tuple[int, Batch, int]]:
        """Number and store the step's lines. Gives each channel's new batches, and their bytes."""
        journal, queued, added = self.journal, {}, []

        def position(id: int) -> int | None:
            if id not in queued and id in self.channels and id not in closed:
                queued[id] = self.channels[id].queued
            return queued.get(id)

        for item in self.board.outputs:
            if isinstance(item, Output):
                data, count, entry = lines.join(item.lines), len(item.lines), None
                if item.transcript:
                    entry = journal.put_entry(
                        item.transcript, self.board.now, item.mark, count, data
                    )
                for id in item.channels:
                    if (at := position(id)) is not None:
                        batch = Batch(at + 1, count, data)
                        journal.put_lines(id, batch, entry)
                        queued[id] = batch.last
                        added.append((id, batch, len(data)))
            elif isinstance(item, Replay) and (at := position(item.link)) is not None:
                count, size = journal.put_replay(item.link, at, item.session, item.marks)
                queued[item.link] = at + count
                added.append((item.link, Batch(at + 1, count, b""), size))
            elif isinstance(item, Erase):
                journal.erase(item.session)
        return added

    def sent(self, id: int) -> None:
        """The caller has sent what it could of this step's lines; the rest wait on the disk."""
        if outbox := self.outboxes.get(id):
            outbox.forget(self.channels[id].queued)

    def _prune(self) -> None:
        """Keep transcripts within their age and size, oldest first, a little in each step."""
        board, settings = self.board, self.board.rules.server
        before = board.now - settings.transcript_age
        excess = (
            self.journal.transcript_bytes(settings.transcript_limit) - settings.transcript_limit
        )
        kept = (s for s in board.sessions.values() if not s.parent and not s.removed)
        due: list[Session] = [s for s in kept if excess > 0 or s.created_at < before]
        self._prune_at = board.now + PRUNE_EVERY_SECONDS
        budget = PRUNE_BYTES
        for session in sorted(due, key=lambda s: s.updated_at):
            if freed := self.journal.prune(session.id, before, min(excess, budget)):
                board.save(session).truncated = True
                if session.updated_at < before and not session.run:
                    session.choices.offered = b"{}"  # most of the record, and only joining needs it
                self._prune_at = board.now
                excess, budget = excess - freed, budget - max(freed, PRUNE_BYTES // 20)
                if budget <= 0:
                    break
