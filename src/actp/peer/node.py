"""A node: its peers, the queue to each, and its inbox.

Every change is made inside `with node.step():`. The steps of one turn of the event loop share a
transaction, and nothing that they did is sent, acknowledged or answered until it is committed. If
the commit fails, memory is read again from the journal, as after a crash.
"""

import asyncio
import logging
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from actp.errors import Refused
from actp.peer import frames
from actp.peer.identity import SECRET_BYTES
from actp.peer.store import Event, PeerRecord, State, Store
from actp.store.journal import Damaged, JournalOutbox, Unwritable
from actp.wire import lines
from actp.wire.channel import Batch, Channel
from actp.wire.jsontext import Json, encode, value

log = logging.getLogger(__name__)

MAX_QUEUE_BYTES = 1 << 30  # for each peer: what waits to go to it, and what waits here from it
MAX_PEERS = 1000
SYNC_SECONDS = 0.2
JOURNAL_ERRORS = (sqlite3.Error, Damaged, Unwritable)


class Carrier(Protocol):
    """The socket that a peer is on."""

    def flush_soon(self) -> None: ...
    def tick(self) -> None: ...
    def drop(self) -> None: ...


class Peer:
    def __init__(self, store: Store, record: PeerRecord) -> None:
        self.id = f"peer_{record.number:03d}"
        self.card_fact = f"card of {self.id}"  # kept out of the record, which each commit writes
        self.record = record
        received, acked, queued, stored = store.position(record.number)
        self.outbox = JournalOutbox(store, record.number)
        self.stored, self.trimmed = stored, acked  # its queue's bytes, and the last line deleted
        self.channel = Channel(self.outbox, received=received, queued=queued, acked=acked)
        self.carrier: Carrier | None = None
        self.uncommitted: list[bytes] = []  # lines to it
        self.held = self.held_bytes = 0  # messages from it that nobody has dealt with
        self.refusal = ""  # why it turns us away, if it does
        self.disowns_us = False  # it is that node itself, and it no longer knows our key
        self.problem = ""  # why the last dial failed

    @property
    def waiting(self) -> int:
        return self.channel.queued - self.channel.acked + len(self.uncommitted)

    @property
    def gone(self) -> bool:
        """A guest with no key cannot be told from a stranger, so it never returns as itself."""
        return not (self.record.key or self.record.link or self.carrier)


class Node:
    def __init__(self, store: Store, name: str, max_queue: int, boot: str, has_agent: bool) -> None:
        """Read the journal and recover. Raises Damaged or Unwritable."""
        self.store = store
        self.name = name
        self.max_queue = max_queue
        self.has_agent = has_agent
        self.repeats = 0  # messages that came twice, and were kept once
        self.fresh_stream = secrets.token_hex(8)  # for the next peers that are added
        # Callers that wait for a reply, by peer and message; each says whether it still listens.
        self.askers: dict[tuple[str, str], Callable[[], bool]] = {}
        self.damage: asyncio.Future[Damaged] = asyncio.Future()
        self._commit: list[asyncio.Future[bool]] | None = None  # who waits for the open one
        self._changed = asyncio.Event()
        self._touched: set[Peer] = set()
        with store:
            self._recover(boot)
            self._load()
        store.sync()

    def _recover(self, boot: str) -> None:
        facts = self.store.facts()
        if "secret" not in facts:
            self.store.put_fact("secret", secrets.token_hex(SECRET_BYTES))
        if facts.get("running_on", "") not in ("", boot):
            log.warning("this machine went down without warning; the last messages may be lost")
            self.store.check()
            for record in self.store.peers():
                record.stream = self.fresh_stream  # numbers that a peer has seen may be used again
                self.store.put_peer(record)
        self.store.put_fact("running_on", boot)
        if not self.has_agent:
            for seq, _, _ in self.store.open_messages(State.FOR_AGENT, State.WITH_AGENT):
                self.store.set_state(seq, State.UNREAD)

    def _load(self) -> None:
        self.facts = self.store.facts()
        self.seq = self.committed_seq = self.store.last_seq()
        self.peers = {p.id: p for p in (Peer(self.store, r) for r in self.store.peers())}
        used = (peer.record.server_seq for peer in self.peers.values())
        self.server_seq = max([self.number("server_seq"), *used])
        self.unread = self.store.count("event", {"state = ?": State.UNREAD})
        for _, peer_id, size in self.store.open_messages(*State):
            self._hold(peer_id, 1, size)

    def close(self) -> None:
        self._finish()
        with suppress(*JOURNAL_ERRORS), self.store:
            self.store.put_fact("running_on", "")

    async def keep_disk_close(self) -> None:
        """Sync from another thread, so that a checkpoint finds little to wait for."""
        while await self.changed():
            await asyncio.sleep(SYNC_SECONDS)
            await asyncio.to_thread(self.store.sync_log)

    # Steps

    @contextmanager
    def step(self) -> Iterator[None]:
        """Raises Refused if the journal fails. Check first: other errors undo nothing."""
        try:
            if self._commit is None:
                self.store.__enter__()
                self._commit = []
                asyncio.get_running_loop().call_soon(self._finish)
            yield
        except JOURNAL_ERRORS as error:
            self._finish(error)
            raise _unwritable() from None

    async def saved(self) -> None:
        """Wait until every step so far is committed. Raises Refused."""
        if self._commit is not None:
            outcome: asyncio.Future[bool] = asyncio.Future()
            self._commit.append(outcome)
            if not await outcome:
                raise _unwritable()

    async def changed(self, deadline: float | None = None) -> bool:
        """Wait for the next commit. False if the `time.monotonic` deadline comes first."""
        try:
            async with asyncio.timeout(deadline and deadline - time.monotonic()):
                return await self._changed.wait()
        except TimeoutError:
            return False

    def _finish(self, error: Exception | None = None) -> None:
        commit, touched = self._commit, self._touched
        if commit is None:
            return None
        self._commit, self._touched = None, set()
        try:
            written = [] if error else [(peer, *self._write(peer)) for peer in touched]
        except JOURNAL_ERRORS as failure:
            error = failure
        try:
            self.store.__exit__(None, error, None)
        except (Damaged, Unwritable) as failure:
            error = failure
        for outcome in commit:
            if not outcome.cancelled():
                outcome.set_result(error is None)
        if error:
            return self._start_over(error)
        self.committed_seq = self.seq
        for peer, batch, freed in written:
            self._release(peer, batch, freed)
        self._changed.set()
        self._changed.clear()
        return None

    def _write(self, peer: Peer) -> tuple[Batch, int]:
        number, channel = peer.record.number, peer.channel
        batch = Batch(channel.queued + 1, len(peer.uncommitted), lines.join(peer.uncommitted))
        if batch.count:
            self.store.put_lines(number, batch, None)
        freed = self.store.trim(number, channel.acked) if channel.acked > peer.trimmed else 0
        if freed or channel.received > channel.settled or not batch.count:
            self.store.put_position(number, channel.received, channel.acked)
        self.store.put_peer(peer.record)
        return batch, freed

    def _release(self, peer: Peer, batch: Batch, freed: int) -> None:
        outbox, channel = peer.outbox, peer.channel
        peer.stored += len(batch.data) - freed
        peer.trimmed = channel.acked
        if batch.count:
            if channel.sent == channel.queued:
                outbox.add(batch)
            else:  # all that wait are read from the disk together, and so share a frame
                outbox.forget(channel.queued)
            channel.queued, peer.uncommitted = batch.last, []
        channel.settle()
        if peer.carrier:
            peer.carrier.flush_soon()

    def _start_over(self, error: Exception) -> None:
        for peer in self.peers.values():
            if peer.carrier:
                peer.carrier.drop()
        if isinstance(error, Unwritable):
            log.error("cannot write the journal (%s); nothing is taken until it can be", error)
            try:
                return self._load()
            except JOURNAL_ERRORS as failure:
                error = failure
        return self.give_up(error)

    def give_up(self, error: Exception) -> None:
        if not self.damage.done():
            self.damage.set_result(Damaged(str(error)))

    def touch(self, peer: Peer) -> None:
        """Have this step save the peer's record and position."""
        self._touched.add(peer)

    def save_acks(self) -> None:
        """Delete what peers have acknowledged since their last step. Raises Refused."""
        if owed := [p for p in self.peers.values() if p.channel.acked > p.trimmed]:
            with self.step():
                self._touched.update(owed)

    def put_fact(self, name: str, item: object) -> None:
        self.facts[name] = item
        self.store.put_fact(name, item)

    def number(self, name: str, default: int = 0) -> int:
        """A fact that is one."""
        return int(str(self.facts.get(name, default)))

    def announce(self, kind: str, **fields: object) -> None:
        self.seq += 1
        self.store.put_event(Event(self.seq, kind, time.time(), encode(frames.present(**fields))))

    # Peers

    def peer(self, peer_id: str) -> Peer:
        """Raises Refused."""
        if peer_id not in self.peers:
            message = f"there is no peer {peer_id!r}; GET /peers or `actp peer peers` lists them"
            raise Refused(404, "ERR_PEER_NOT_FOUND", message)
        return self.peers[peer_id]

    def only_peer(self) -> Peer:
        """One that is away still counts: else a drop would send its messages to another."""
        known = [peer for peer in self.peers.values() if not peer.gone]
        if len(known) > 1:
            ids = ", ".join(peer.id for peer in known)
            raise Refused(400, "ERR_AMBIGUOUS_PEER", f"name the peer that this is for: {ids}")
        if not known:
            message = "this node has no peer. Connect to another node's link, or give it this one's"
            raise Refused(503, "ERR_NOT_CONNECTED", message)
        return known[0]

    def with_key(self, key: str) -> Peer | None:
        return next((p for p in self.peers.values() if key and p.record.key == key), None)

    def add_peer(self, key: str) -> Peer:
        """Raises Refused."""
        if len(self.peers) >= MAX_PEERS:
            spare = next((p for p in self.peers.values() if p.gone and not p.waiting), None)
            if spare is None:
                raise Refused(429, "ERR_TOO_MANY_PEERS", f"a node may have {MAX_PEERS} peers")
            self.remove_peer(spare)
        self.put_fact("last_peer", number := self.number("last_peer") + 1)
        peer = Peer(self.store, PeerRecord(number, "", key, self.fresh_stream))
        self.peers[peer.id] = peer
        self.touch(peer)
        return peer

    def remove_peer(self, peer: Peer) -> None:
        """It still has the link, so its key is barred for as long as the link's token lasts."""
        if peer.carrier:
            peer.carrier.drop()
        if peer.record.key:
            self.put_fact("barred", f"{self.facts.get('barred', '')} {peer.record.key}")
        self.put_fact("server_seq", self.server_seq)
        self.put_fact(peer.card_fact, None)
        del self.peers[peer.id]
        self._touched.discard(peer)
        self.store.drop_peer(peer.record.number)
        self.fresh_stream = secrets.token_hex(8)

    def rename(self, peer: Peer, name: str) -> None:
        peer.record.name, peer.record.named_here = name, True
        self.touch(peer)

    def is_barred(self, key: str) -> bool:
        return key in str(self.facts.get("barred", "")).split() and not self.with_key(key)

    def replace_secret(self) -> None:
        self.put_fact("secret", secrets.token_hex(SECRET_BYTES))
        self.put_fact("barred", "")

    # Sending

    def check_room(self, peer: Peer) -> None:
        """Raises Refused if a message to `peer` could not be promised."""
        if peer.gone or peer.refusal:
            why = peer.refusal or "it has left, and has no key to be known by if it returns"
            raise Refused(503, "ERR_NOT_CONNECTED", f"cannot send to {peer.id}: {why}")
        self.check_queue(peer)

    def check_queue(self, peer: Peer) -> None:
        """Raises Refused if it is full."""
        if peer.waiting >= self.max_queue or peer.stored >= MAX_QUEUE_BYTES:
            message = f"{peer.waiting:,} messages already wait for {peer.id}; try again later"
            raise Refused(429, "ERR_QUEUE_FULL", message)

    def frame(self, kind: str, **fields: object) -> Json:
        frame = {"type": kind, "ts": frames.timestamp(time.time()), "from": self.name}
        given = frames.present(**fields)
        return {"message_id": given.get("message_id") or frames.new_id("msg"), **frame, **given}

    def queue(self, peer: Peer, line: bytes) -> None:
        peer.uncommitted.append(line)
        self.touch(peer)

    def send(self, peer: Peer, frame: Json, task_id: str | None = None) -> None:
        """Number a message, queue it and put it in the history. Raises Refused if it is unfit."""
        frame["server_seq"] = number = self.server_seq + 1
        line = frames.write(frame)
        self.server_seq = peer.record.server_seq = number
        self.seq += 1
        ids = peer.id, frame["message_id"], frame.get("context_id"), task_id
        self.store.put_event(Event(self.seq, "sent", time.time(), line, *ids))
        peer.record.sent += 1
        self.queue(peer, line)

    def sent_before(self, peer: Peer, message_id: str | None, parts: list[Json]) -> Event | None:
        """The earlier message with this id, which makes a retry safe. Raises Refused."""
        earlier = self.store.message("sent", peer.id, message_id) if message_id else None
        if earlier and frames.parts_of(value(earlier.body)) != parts:
            message = f"another message to {peer.id} has the id {message_id!r}; give this its own"
            raise Refused(409, "ERR_DUPLICATE_ID", message)
        return earlier

    # Receiving

    def is_full(self, peer: Peer) -> bool:
        return peer.held >= self.max_queue or peer.held_bytes >= MAX_QUEUE_BYTES

    def _hold(self, peer_id: str | None, count: int, size: int) -> None:
        if peer := self.peers.get(peer_id or ""):
            peer.held += count
            peer.held_bytes += count * size

    def deliver(self, peer: Peer, frame: Json, line: bytes, id: str, task_id: str | None) -> None:
        """Give a peer's message to whoever waits for it, else to the agent or the inbox."""
        is_reply = frame.get("type") == frames.REPLY
        answers = frames.label(frame, "correlation_id") if is_reply else None
        asker = self.askers.get((peer.id, answers or ""))
        state: State | None = State.UNREAD
        if asker and asker() and not self.reply_to(peer, answers or ""):
            state = None
        elif self.has_agent and not is_reply and not frame.get("automatic"):
            state = State.FOR_AGENT
        self.seq += 1
        ids = peer.id, id, frames.label(frame, "context_id"), task_id, answers
        self.store.put_event(Event(self.seq, "message", time.time(), line, *ids, state))
        peer.record.received += 1
        self.unread += state == State.UNREAD
        self._hold(peer.id, state is not None, len(line))

    def reply_to(self, peer: Peer, message_id: str) -> Event | None:
        found = self.store.events({"answers = ?": message_id, "peer = ?": peer.id}, 1)
        return found[0] if found else None

    def done_with(self, event: Event, receipt: str | None = None) -> None:
        self.store.set_state(event.seq, None, receipt)
        self.unread -= event.state == State.UNREAD
        self._hold(event.peer, -1, len(event.body))


def _unwritable() -> Refused:
    message = "the node cannot write its journal, so this was not done. Free some disk space."
    return Refused(507, "ERR_STORAGE", message)
