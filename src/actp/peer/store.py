"""A node's journal. Queues to peers are the server's outboxes; this adds the rest.

`event` is the one log behind the stream, the inbox and the history: a message is a row of it.
"""

import os
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing
from enum import IntEnum
from typing import NamedTuple, TypeVar

import msgspec

from actp.store.journal import PRUNE_ROWS, Journal
from actp.system.syncing import sync_file
from actp.wire.jsontext import Json, encode, value

HISTORY_SECONDS = 30 * 86400  # for what was sent or read, and for tasks that are over
HISTORY_BYTES = 2 << 30
MIN_HISTORY_SECONDS = 3600  # whatever the size: a retry is known by the message that it repeats
PAGE_BYTES = 8 << 20  # one query returns about this much at most
DISK_PAGE_BYTES = 1024  # each commit writes a few whole pages, however small its message
WAL_BYTES = 16 << 20  # between checkpoints, each of which syncs

_SCHEMA = """
CREATE TABLE IF NOT EXISTS peer (number INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS event (seq INTEGER PRIMARY KEY, kind, time, body BLOB, peer,
    message_id, context, task, answers, state, receipt);
CREATE UNIQUE INDEX IF NOT EXISTS event_id ON event (message_id, kind, peer)
    WHERE message_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS event_open ON event (state) WHERE state IS NOT NULL;
CREATE INDEX IF NOT EXISTS event_context ON event (context) WHERE context IS NOT NULL;
CREATE INDEX IF NOT EXISTS event_answers ON event (answers) WHERE answers IS NOT NULL;
CREATE INDEX IF NOT EXISTS event_receipt ON event (receipt) WHERE receipt IS NOT NULL;
CREATE TABLE IF NOT EXISTS task (id TEXT PRIMARY KEY, peer, shared_id, status, created, updated,
    body BLOB);
CREATE INDEX IF NOT EXISTS task_shared ON task (shared_id, peer);
CREATE INDEX IF NOT EXISTS task_status ON task (status);
CREATE TABLE IF NOT EXISTS artifact (task, revision, crc, body BLOB);
CREATE INDEX IF NOT EXISTS artifact_order ON artifact (task, revision, crc);
CREATE TRIGGER IF NOT EXISTS task_deleted AFTER DELETE ON task
    BEGIN DELETE FROM artifact WHERE task = old.id; END;
CREATE TABLE IF NOT EXISTS session (key BLOB PRIMARY KEY, id TEXT) WITHOUT ROWID;
"""

T = TypeVar("T")
Filters = dict[str, object]  # SQL conditions with one parameter each; those with None are left out


class State(IntEnum):
    """The state of a received message that has not been handled yet."""

    UNREAD = 1
    FOR_AGENT = 2
    WITH_AGENT = 3


class Event(NamedTuple):
    seq: int
    kind: str  # message (received), sent, peer, status or artifact
    time: float
    body: bytes  # a message's frame, or another event's fields
    peer: str | None = None
    message_id: str | None = None
    context: str | None = None
    task: str | None = None
    answers: str | None = None  # the message that this one replies to
    state: int | None = None
    receipt: str | None = None  # of the request that took it from the inbox


class PeerRecord(msgspec.Struct):
    number: int
    name: str
    key: str  # empty for a node without acks, which proves no identity
    stream: str  # names our numbering of lines to it, which starts anew if we lose our place
    their_stream: str = ""
    link: str | None = None
    named_here: bool = False
    sent: int = 0
    server_seq: int = 0  # of the last message to it
    received: int = 0
    connected_at: str | None = None
    disconnected_at: str | None = None


def _where(filters: Filters) -> tuple[str, list[object]]:
    used = {test: item for test, item in filters.items() if item is not None}
    return " AND ".join(used) or "1", list(used.values())


def _page(items: Iterable[T], size_of: Callable[[T], int]) -> list[T]:
    page = []
    size = 0
    for item in items:
        page.append(item)
        size += size_of(item)
        if size >= PAGE_BYTES:
            break
    return page


def _task_bytes(row: tuple[Json, int]) -> int:
    task, body_bytes = row
    return body_bytes + int(task["artifact_bytes"])


class Store(Journal):
    """Its own methods raise sqlite3.Error; `with store:` turns that into Damaged or Unwritable."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        # Kept open, so that a sync needs no free descriptor and hears of every failed write.
        self._wal_descriptor = os.open(path + "-wal", os.O_RDWR)

    def close(self) -> None:
        os.close(self._wal_descriptor)
        super().close()

    def sync_commits(self) -> None:
        """Puts every commit so far on the disk. Any thread may call this. Raises OSError."""
        sync_file(self._wal_descriptor)

    def _prepare(self, path: str) -> None:
        self._run(f"PRAGMA page_size = {DISK_PAGE_BYTES}")
        self._run("PRAGMA fullfsync = ON")  # for checkpoints on macOS
        super()._prepare(path)
        self._run(f"PRAGMA wal_autocheckpoint = {WAL_BYTES // DISK_PAGE_BYTES}")
        self._db.executescript(_SCHEMA)

    def _select(
        self, source: str, filters: Filters, limit: int, offset: int, newest_first: bool
    ) -> closing[sqlite3.Cursor]:
        tests, items = _where(filters)
        order = "DESC" if newest_first else "ASC"
        query = f"SELECT {source} WHERE {tests} ORDER BY rowid {order} LIMIT ? OFFSET ?"
        return closing(self._run(query, [*items, limit, offset]))

    def count(self, table: str, filters: Filters) -> int:
        tests, items = _where(filters)
        return int(self._run(f"SELECT count(*) FROM {table} WHERE {tests}", items).fetchone()[0])

    # Peers

    def peers(self) -> list[PeerRecord]:
        rows = self._run("SELECT body FROM peer ORDER BY number")
        return [msgspec.msgpack.decode(body, type=PeerRecord) for (body,) in rows]

    def put_peer(self, record: PeerRecord) -> None:
        row = record.number, msgspec.msgpack.encode(record)
        self._run("INSERT OR REPLACE INTO peer VALUES (?, ?)", row)

    def drop_peer(self, number: int) -> None:
        self._run("DELETE FROM peer WHERE number = ?", (number,))
        self.drop_channel(number)

    # Events

    def last_seq(self) -> int:
        return int(self._run("SELECT max(seq) FROM event").fetchone()[0] or 0)

    def put_event(self, event: Event) -> None:
        self._run("INSERT INTO event VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", event)

    def message(self, kind: str, peer: str, message_id: str) -> Event | None:
        query = "SELECT * FROM event WHERE message_id = ? AND kind = ? AND peer = ?"
        row = self._run(query, (message_id, kind, peer)).fetchone()
        return Event(*row) if row else None

    def events(
        self, filters: Filters, limit: int, offset: int = 0, *, newest_first: bool = False
    ) -> list[Event]:
        with self._select("* FROM event", filters, limit, offset, newest_first) as rows:
            return _page(map(Event._make, rows), lambda event: len(event.body))

    def set_state(self, seq: int, state: State | None, receipt: str | None = None) -> None:
        self._run("UPDATE event SET state = ?, receipt = ? WHERE seq = ?", (state, receipt, seq))

    def rename_message(self, seq: int, message_id: str) -> None:
        self._run("UPDATE event SET message_id = ? WHERE seq = ?", (message_id, seq))

    def open_messages(self, *states: State) -> list[tuple[int, str, int]]:
        """Returns the seq, peer id and size of each message in one of `states`."""
        query = "SELECT seq, peer, length(body) FROM event WHERE state = ?"
        return [row for state in states for row in self._run(query, (state,))]

    def prune_history(self, now: float, final: tuple[str, ...]) -> bool:
        """Deletes one batch of expired history. Returns True if there may be more.

        The newest event stays, since the next one's number comes from it.
        """
        before = now - HISTORY_SECONDS
        too_large = self.transcript_bytes(HISTORY_BYTES) > HISTORY_BYTES
        events_before = now - MIN_HISTORY_SECONDS if too_large else before
        deleted = self._run(
            "DELETE FROM event WHERE seq IN (SELECT seq FROM event WHERE state IS NULL AND seq < ? "
            "ORDER BY seq LIMIT ?) AND time < ?",
            (self.last_seq(), PRUNE_ROWS, events_before),
        ).rowcount
        query = "DELETE FROM task WHERE updated < ? AND status IN (?, ?, ?)"
        self._run(query, (before, *final))
        return deleted == PRUNE_ROWS

    # Tasks, and the coding agent's sessions

    def put_task(self, task: Json, now: float) -> None:
        self._run(
            "INSERT INTO task VALUES (?1, ?2, ?3, ?4, ?5, ?5, ?6) ON CONFLICT DO UPDATE "
            "SET peer = ?2, status = ?4, updated = ?5, body = ?6",
            (task["id"], task["peer_id"], task["shared_id"], task["status"], now, encode(task)),
        )

    def tasks(
        self, filters: Filters, limit: int = 1, offset: int = 0, *, newest_first: bool = False
    ) -> list[Json]:
        with self._select("body FROM task", filters, limit, offset, newest_first) as rows:
            sized = ((value(body), len(body)) for (body,) in rows)
            return [task for task, _ in _page(sized, _task_bytes)]

    def shared_tasks(self, *states: str) -> list[tuple[str, str]]:
        """Returns the id and peer id of each shared task in one of `states`."""
        query = "SELECT id, peer FROM task WHERE status = ? AND peer IS NOT NULL"
        return [row for state in states for row in self._run(query, (state,))]

    def put_artifact(self, task_id: str, revision: int, crc: int, body: bytes) -> None:
        self._run("INSERT INTO artifact VALUES (?, ?, ?, ?)", (task_id, revision, crc, body))

    def artifacts(self, task_id: str) -> list[msgspec.Raw]:
        query = "SELECT body FROM artifact WHERE task = ? ORDER BY revision, crc, rowid"
        return [msgspec.Raw(body) for (body,) in self._run(query, (task_id,))]

    def session(self, key: bytes) -> str | None:
        row = self._run("SELECT id FROM session WHERE key = ?", (key,)).fetchone()
        return str(row[0]) if row else None

    def put_session(self, key: bytes, session_id: str) -> None:
        self._run("INSERT OR REPLACE INTO session VALUES (?, ?)", (key, session_id))
