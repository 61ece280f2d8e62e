"""A node: its peers, the queue to each, and its inbox.

Every change is made inside `with node.transaction():`. Nothing that it did is sent, acknowledged or
answered until it is synced to the disk. If the commit fails, memory is read again from the
journal, as after a crash.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from actp.errors import Refused
from actp.peer import frames
from actp.peer.commits import JOURNAL_ERRORS, GroupCommit, Publish, SyncFailed
from actp.peer.identity import SECRET_BYTES
from actp.peer.store import Event, PeerRecord, State, Store
from actp.store.journal import Damaged, JournalOutbox, Unwritable
from actp.wire import lines
from actp.wire.channel import Batch, Channel
from actp.wire.jsontext import Json, encode, value

log = logging.getLogger(__name__)

MAX_QUEUE_BYTES = 1 << 30  # for each peer: what waits to go to it, and what waits here from it
MAX_PEERS = 1000


class Carrier(Protocol):
    """The socket that a peer is on."""

    def flush_soon(self) -> None: ...
    def tick(self) -> None: ...
    def drop(self) -> None: ...


class _SyncedOutbox(JournalOutbox):
    """Hides the lines that are in the journal but not yet on the disk."""

    last_synced = 0

    def read(self, seq: int) -> Batch:
        return super().read(seq).cut(seq, self.last_synced - seq + 1)


class _Written(NamedTuple):
    """What one commit stored for a peer. More may be queued and received during its sync."""

    batch: Batch
    freed_bytes: int
    acked: int
    their_stream: str
    received: int


class Peer:
    def __init__(self, store: Store, record: PeerRecord) -> None:
        self.id = f"peer_{record.number:03d}"
        self.card_fact = f"card of {self.id}"  # kept out of the record, which each commit writes
        self.record = record
        received, acked, queued, stored = store.position(record.number)
        self.outbox = _SyncedOutbox(store, record.number)
        self.outbox.last_synced = queued
        self.queue_bytes = stored
        self.trimmed = acked  # the last line that was deleted from its queue
        self.channel = Channel(self.outbox, received=received, queued=queued, acked=acked)
        self.carrier: Carrier | None = None
        self.unsynced: list[bytes] = []  # lines to it that are not on the disk yet
        self.unhandled = 0  # messages from it that are unread, or wait for the agent
        self.unhandled_bytes = 0
        self.refusal = ""  # why it refuses our connections, if it does
        self.has_removed_us = False  # the refusal is known to come from the peer itself
        self.dial_error = ""  # why the last dial failed

    @property
    def waiting(self) -> int:
        return self.channel.queued - self.channel.acked + len(self.unsynced)

    @property
    def gone(self) -> bool:
        """True for a keyless guest that has left. If it returns, it will be a new peer."""
        return not (self.record.key or self.record.link or self.carrier)

    def write(self, store: Store) -> _Written:
        """Writes its new lines, position and record into the open transaction."""
        number = self.record.number
        channel = self.channel
        batch = Batch(channel.queued + 1, len(self.unsynced), lines.join(self.unsynced))
        if batch.count:
            store.put_lines(number, batch, None)
        freed = store.trim(number, channel.acked) if channel.acked > self.trimmed else 0
        if freed or channel.received > channel.settled or not batch.count:
            store.put_position(number, channel.received, channel.acked)
        store.put_peer(self.record)
        return _Written(batch, freed, channel.acked, self.record.their_stream, channel.received)

    def publish(self, written: _Written) -> None:
        """Sends and acknowledges what `write` stored, now that it is on the disk."""
        channel = self.channel
        batch = written.batch
        self.queue_bytes += len(batch.data) - written.freed_bytes
        self.trimmed = written.acked
        if batch.count:
            if channel.sent == channel.queued:
                self.outbox.add(batch)
            else:  # all that wait are read from the disk together, and so share a frame
                self.outbox.forget(channel.queued)
            channel.queued = batch.last
            self.outbox.last_synced = batch.last
            del self.unsynced[: batch.count]
        if written.their_stream == self.record.their_stream:
            settled = max(channel.settled, written.received)
            channel.settle()
            channel.settled = settled  # not the lines that came during the sync
        if self.carrier:
            self.carrier.flush_soon()


class Node:
    def __init__(self, store: Store, name: str, max_queue: int, boot: str, has_agent: bool) -> None:
        """Reads the journal and recovers. Raises Damaged or Unwritable."""
        self.store = store
        self.name = name
        self.max_queue = max_queue
        self.has_agent = has_agent
        self.duplicates = 0  # messages that came twice, and were kept once
        self.next_stream = secrets.token_hex(8)  # for the next peers that are added
        # Callers that wait for a reply, by peer and message; each says whether it still listens.
        self.reply_waiters: dict[tuple[str, str], Callable[[], bool]] = {}
        self.failure: asyncio.Future[Damaged | SyncFailed] = asyncio.Future()  # the node must stop
        self._commits = GroupCommit(store, self._before_commit, self._on_commit_failure)
        self.transaction = self._commits.transaction
        self.synced = self._commits.synced
        self._changed = asyncio.Event()
        self._dirty: set[Peer] = set()
        with store:
            self._recover(boot)
            self._load()
        store.sync()

    def _recover(self, boot: str) -> None:
        facts = self.store.facts()
        if "secret" not in facts:
            self.store.put_fact("secret", secrets.token_hex(SECRET_BYTES))
        last_boot = facts.get("running_on", "")
        if last_boot not in ("", boot):
            self.store.check()
            if facts.get("synced_on") != last_boot:
                self._restart_numbering()
        self.store.put_fact("running_on", boot)
        self.store.put_fact("synced_on", boot)  # 0.2.0, which sent before syncing, does not set it
        if not self.has_agent:
            for seq, _, _ in self.store.open_messages(State.FOR_AGENT, State.WITH_AGENT):
                self.store.set_state(seq, State.UNREAD)

    def _restart_numbering(self) -> None:
        """Peers may have seen lines that the journal has lost, whose numbers will be used again."""
        log.warning("this machine went down without warning; the last messages may be lost")
        for record in self.store.peers():
            record.stream = self.next_stream
            self.store.put_peer(record)

    def _load(self) -> None:
        self.facts = self.store.facts()
        self.seq = self.store.last_seq()
        self.synced_seq = self.seq
        peers = [Peer(self.store, record) for record in self.store.peers()]
        self.peers = {peer.id: peer for peer in peers}
        used = (peer.record.server_seq for peer in self.peers.values())
        self.server_seq = max([self.int_fact("server_seq"), *used])
        self.unread = self.store.count("event", {"state = ?": State.UNREAD})
        for _, peer_id, size in self.store.open_messages(*State):
            self._count_unhandled(peer_id, 1, size)

    def close(self) -> None:
        self._commits.close()
        if not self.failure.done():
            with suppress(*JOURNAL_ERRORS), self.store:
                self.store.put_fact("running_on", "")

    # Transactions

    async def changed(self, deadline: float | None = None) -> bool:
        """Waits for the next sync. False if the `time.monotonic` deadline comes first."""
        try:
            async with asyncio.timeout(deadline and deadline - time.monotonic()):
                return await self._changed.wait()
        except TimeoutError:
            return False

    def _before_commit(self) -> Publish:
        written = {peer: peer.write(self.store) for peer in self._dirty}
        self._dirty.clear()
        return partial(self._publish, self.seq, written)

    def _publish(self, seq: int, written: dict[Peer, _Written]) -> None:
        self.synced_seq = seq
        for peer, stored in written.items():
            peer.publish(stored)
        self._changed.set()
        self._changed.clear()

    def _on_commit_failure(self, error: Exception) -> None:
        self._dirty.clear()
        for peer in self.peers.values():
            if peer.carrier:
                peer.carrier.drop()
        if self.failure.done() or not isinstance(error, Unwritable):
            self.fail(error)
            return
        log.error("cannot write the journal (%s); nothing is taken until it can be", error)
        try:
            self._load()
        except JOURNAL_ERRORS as failure:
            self.fail(failure)

    def fail(self, error: Exception) -> None:
        """Has the node stop, because its journal cannot be trusted."""
        if not self.failure.done():
            self.failure.set_result(error if isinstance(error, SyncFailed) else Damaged(str(error)))

    def mark_dirty(self, peer: Peer) -> None:
        """Has the open transaction save the peer's record and position."""
        self._dirty.add(peer)

    def save_acks(self) -> None:
        """Deletes what peers have acknowledged since their last commit. Raises Refused."""
        to_trim = [peer for peer in self.peers.values() if peer.channel.acked > peer.trimmed]
        if to_trim:
            with self.transaction():
                self._dirty.update(to_trim)

    def put_fact(self, name: str, item: object) -> None:
        self.facts[name] = item
        self.store.put_fact(name, item)

    def int_fact(self, name: str, default: int = 0) -> int:
        return int(str(self.facts.get(name, default)))

    def emit(self, kind: str, **fields: object) -> None:
        """Adds an event that is not a message to the stream."""
        self.seq += 1
        self.store.put_event(
            Event(self.seq, kind, time.time(), encode(frames.without_none(**fields)))
        )

    # Peers

    def peer(self, peer_id: str) -> Peer:
        """Raises Refused."""
        if peer_id not in self.peers:
            message = f"there is no peer {peer_id!r}; GET /peers or `actp peer peers` lists them"
            raise Refused(404, "ERR_PEER_NOT_FOUND", message)
        return self.peers[peer_id]

    def only_peer(self) -> Peer:
        """Returns the node's one peer. Raises Refused if it has none, or several.

        A disconnected peer counts. Otherwise a drop would redirect its messages to another.
        """
        known = [peer for peer in self.peers.values() if not peer.gone]
        if len(known) > 1:
            ids = ", ".join(peer.id for peer in known)
            raise Refused(400, "ERR_AMBIGUOUS_PEER", f"name the peer that this is for: {ids}")
        if not known:
            message = "this node has no peer. Connect to another node's link, or give it this one's"
            raise Refused(503, "ERR_NOT_CONNECTED", message)
        return known[0]

    def peer_with_key(self, key: str) -> Peer | None:
        return next((p for p in self.peers.values() if key and p.record.key == key), None)

    def add_peer(self, key: str) -> Peer:
        """Raises Refused."""
        if len(self.peers) >= MAX_PEERS:
            spare = next((p for p in self.peers.values() if p.gone and not p.waiting), None)
            if spare is None:
                raise Refused(429, "ERR_TOO_MANY_PEERS", f"a node may have {MAX_PEERS} peers")
            self.remove_peer(spare)
        number = self.int_fact("last_peer") + 1
        self.put_fact("last_peer", number)
        peer = Peer(self.store, PeerRecord(number, "", key, self.next_stream))
        self.peers[peer.id] = peer
        self.mark_dirty(peer)
        return peer

    def remove_peer(self, peer: Peer) -> None:
        """Also bans its key until the token is replaced, because it still has the link."""
        if peer.carrier:
            peer.carrier.drop()
        if peer.record.key:
            self.put_fact("barred", f"{self.facts.get('barred', '')} {peer.record.key}")
        self.put_fact("server_seq", self.server_seq)
        self.put_fact(peer.card_fact, None)
        del self.peers[peer.id]
        self._dirty.discard(peer)
        self.store.drop_peer(peer.record.number)
        self.next_stream = secrets.token_hex(8)

    def rename(self, peer: Peer, name: str) -> None:
        peer.record.name = name
        peer.record.named_here = True
        self.mark_dirty(peer)

    def is_banned(self, key: str) -> bool:
        return key in str(self.facts.get("barred", "")).split() and not self.peer_with_key(key)

    def replace_secret(self) -> None:
        self.put_fact("secret", secrets.token_hex(SECRET_BYTES))
        self.put_fact("barred", "")

    # Sending

    def check_can_send(self, peer: Peer) -> None:
        """Raises Refused if a message to `peer` could not be promised."""
        if peer.gone or peer.refusal:
            why = peer.refusal or "it has left, and has no key to be known by if it returns"
            raise Refused(503, "ERR_NOT_CONNECTED", f"cannot send to {peer.id}: {why}")
        self.check_queue(peer)

    def check_queue(self, peer: Peer) -> None:
        """Raises Refused if the queue to `peer` is full."""
        if peer.waiting >= self.max_queue or peer.queue_bytes >= MAX_QUEUE_BYTES:
            message = f"{peer.waiting:,} messages already wait for {peer.id}; try again later"
            raise Refused(429, "ERR_QUEUE_FULL", message)

    def new_frame(self, kind: str, **fields: object) -> Json:
        frame = {"type": kind, "ts": frames.timestamp(time.time()), "from": self.name}
        given = frames.without_none(**fields)
        return {"message_id": given.get("message_id") or frames.new_id("msg"), **frame, **given}

    def queue(self, peer: Peer, line: bytes) -> None:
        peer.unsynced.append(line)
        self.mark_dirty(peer)

    def send(self, peer: Peer, frame: Json, task_id: str | None = None) -> None:
        """Numbers, queues and records a message. Raises Refused if it is too large or deep."""
        number = self.server_seq + 1
        frame["server_seq"] = number
        line = frames.write(frame)
        self.server_seq = number
        peer.record.server_seq = number
        self.seq += 1
        event = Event(
            self.seq,
            "sent",
            time.time(),
            line,
            peer=peer.id,
            message_id=frame["message_id"],
            context=frame.get("context_id"),
            task=task_id,
        )
        self.store.put_event(event)
        peer.record.sent += 1
        self.queue(peer, line)

    def find_sent(self, peer: Peer, message_id: str | None, parts: list[Json]) -> Event | None:
        """Returns the message that a retry repeats. Raises Refused if its content differs."""
        earlier = self.store.message("sent", peer.id, message_id) if message_id else None
        if earlier and frames.parts_of(value(earlier.body)) != parts:
            message = f"another message to {peer.id} has the id {message_id!r}; give this its own"
            raise Refused(409, "ERR_DUPLICATE_ID", message)
        return earlier

    # Receiving

    def is_full(self, peer: Peer) -> bool:
        return peer.unhandled >= self.max_queue or peer.unhandled_bytes >= MAX_QUEUE_BYTES

    def _count_unhandled(self, peer_id: str | None, count: int, size: int) -> None:
        if peer := self.peers.get(peer_id or ""):
            peer.unhandled += count
            peer.unhandled_bytes += count * size

    def deliver(
        self, peer: Peer, frame: Json, line: bytes, message_id: str, task_id: str | None
    ) -> None:
        """Stores a peer's message for a caller that awaits it, for the agent or for the inbox."""
        is_reply = frame.get("type") == frames.REPLY
        answers = frames.get_id(frame, "correlation_id") if is_reply else None
        is_waiting = self.reply_waiters.get((peer.id, answers or ""))
        state: State | None = State.UNREAD
        if is_waiting and is_waiting() and not self.find_reply(peer, answers or ""):
            state = None
        elif self.has_agent and not is_reply and not frame.get("automatic"):
            state = State.FOR_AGENT
        self.seq += 1
        event = Event(
            self.seq,
            "message",
            time.time(),
            line,
            peer=peer.id,
            message_id=message_id,
            context=frames.get_id(frame, "context_id"),
            task=task_id,
            answers=answers,
            state=state,
        )
        self.store.put_event(event)
        peer.record.received += 1
        if state == State.UNREAD:
            self.unread += 1
        if state is not None:
            self._count_unhandled(peer.id, 1, len(line))

    def find_reply(self, peer: Peer, message_id: str) -> Event | None:
        found = self.store.events({"answers = ?": message_id, "peer = ?": peer.id}, 1)
        return found[0] if found else None

    def mark_handled(self, event: Event, receipt: str | None = None) -> None:
        self.store.set_state(event.seq, None, receipt)
        if event.state == State.UNREAD:
            self.unread -= 1
        self._count_unhandled(event.peer, -1, len(event.body))
