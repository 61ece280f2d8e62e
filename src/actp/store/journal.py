"""The journal: records, channel positions, unacknowledged lines and transcripts, in SQLite.

One connection, in WAL mode. A commit survives the process, and is not synced to the disk unless
asked. A row of `outbox` holds its lines, or names the row of `transcript` that ends with them.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from zlib_ng.zlib_ng import crc32

from actp.core.records import AnyRecord
from actp.errors import ActpError
from actp.wire.channel import Batch, Outbox

READ_BYTES = 256 << 10  # a backlog is read in batches of about this size
PRUNE_ROWS = 2000  # deleted in one step, so that pruning never holds traffic up
MAX_ERASED_KEYS = 10_000
WAL_PAGES = 4000  # between checkpoints, which sync; a prompt with the largest image needs none
ROW_BITS = 32  # a key is its owner's id, then a number: one index serves for both
LAST_ROW = (1 << ROW_BITS) - 1

_SCHEMA = """
BEGIN;
CREATE TABLE fact (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE record (id INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE position (channel INTEGER PRIMARY KEY, received INTEGER, acked INTEGER);
-- The key ends with the number of the row's last line.
CREATE TABLE outbox (key INTEGER PRIMARY KEY, count, size, entry, crc, data BLOB);
CREATE TABLE transcript (key INTEGER PRIMARY KEY, time, mark, count, size, crc, data BLOB);
PRAGMA user_version = 1;
COMMIT;
"""
decode_record = msgspec.msgpack.Decoder(AnyRecord).decode


class Damaged(Exception):
    """The file does not hold what was written to it."""


class Unwritable(Exception):
    """The disk is full or failing. Nothing was changed; the same step may succeed later."""


def _span(owner: int, first: int = 0, last: int = LAST_ROW) -> tuple[int, int]:
    return owner << ROW_BITS | first, owner << ROW_BITS | last


def _translate(error: sqlite3.Error) -> Exception:
    name = getattr(error, "sqlite_errorname", "")
    full = name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY"))
    return Unwritable(str(error)) if full or name == "SQLITE_BUSY" else Damaged(str(error))


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise _translate(error) from error
    except (msgspec.DecodeError, TypeError) as error:
        raise Damaged(f"unreadable row: {error}") from error


def encode_record(record: AnyRecord) -> bytes:
    try:
        return msgspec.msgpack.encode(record)
    except UnicodeEncodeError:  # one bad name must not fail this commit and every later one
        return msgspec.msgpack.encode(_mended(msgspec.to_builtins(record, builtin_types=[bytes])))


def _mended(item: object) -> object:
    if isinstance(item, dict):
        return {_mended(key): _mended(entry) for key, entry in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_mended, item))
    return item.encode(errors="replace").decode() if isinstance(item, str) else item


def _checked(data: object, crc: int) -> bytes:
    if not isinstance(data, bytes) or crc32(data) != crc:
        raise Damaged("stored messages fail their checksum")
    return data


class Journal:
    """Any method raises Damaged or Unwritable. Writes belong inside `with journal:`."""

    version = 2  # of the format; 1 had the same tables

    def __init__(self, path: str) -> None:
        """Raises ActpError, with the file untouched, if a newer actp wrote it."""
        if path != ":memory:":
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        self._db = sqlite3.connect(path, isolation_level=None, timeout=0)
        self._run = self._db.execute
        self._erased_keys: dict[int, int] = {}  # the last one pruned, for each of the latest
        self._wal_path = path + "-wal"
        self.commits = 0
        self._synced = 0  # of those commits
        try:
            with reading():
                self._prepare(path)
        except BaseException:
            self._db.close()
            raise

    def _prepare(self, path: str) -> None:
        self._run("PRAGMA locking_mode = EXCLUSIVE")  # spares each commit its file locks
        (version,) = self._run("PRAGMA user_version").fetchone()
        if version > self.version:
            raise ActpError(
                f"the journal {path} was written by a newer actp (format {version}; this one reads "
                f"{self.version}). Upgrade actp, or move the file away to start without its "
                "sessions."
            )
        self._run("PRAGMA journal_mode = WAL")
        self._run("PRAGMA synchronous = NORMAL")
        self._run("PRAGMA checkpoint_fullfsync = ON")  # macOS's fsync stops at the drive's cache
        self._run("PRAGMA secure_delete = FAST")
        self._run(f"PRAGMA wal_autocheckpoint = {WAL_PAGES}")
        self._run(f"PRAGMA journal_size_limit = {WAL_PAGES * 4096}")
        if version == 0:
            self._db.executescript(_SCHEMA)
        if version < self.version:
            self._run(f"PRAGMA user_version = {self.version}")

    def close(self) -> None:
        self._db.close()

    def __enter__(self) -> None:
        self._run("BEGIN")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            try:
                self._run("COMMIT")
                self.commits += 1
                return
            except sqlite3.Error as failure:
                error = failure
        with suppress(sqlite3.Error):
            self._run("ROLLBACK")
        if isinstance(error, sqlite3.Error):
            raise _translate(error) from error

    def sync(self) -> None:
        """Put every commit so far on the disk."""
        with reading():
            self._synced = self.commits
            self._run("PRAGMA wal_checkpoint(RESTART)")

    @property
    def synced(self) -> bool:
        return self._synced == self.commits

    def sync_log(self) -> None:
        """Sync SQLite's own log, which is the slow half of `sync`. Any thread may call this."""
        with suppress(OSError), open(self._wal_path, "rb+") as wal:
            os.fsync(wal.fileno())

    def check(self) -> None:
        """Read the whole file."""
        with reading():
            (verdict,) = self._run("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise Damaged(verdict)

    # Facts and records

    def facts(self) -> dict[str, object]:
        with reading():
            return dict(self._run("SELECT name, value FROM fact"))

    def put_fact(self, name: str, value: object) -> None:
        self._run("INSERT OR REPLACE INTO fact VALUES (?, ?)", (name, value))

    def records(self) -> Iterator[AnyRecord]:
        with reading():
            for (body,) in self._run("SELECT body FROM record ORDER BY id"):
                yield decode_record(body)

    def put_record(self, id: int, body: bytes | None) -> None:
        if body is None:
            self._run("DELETE FROM record WHERE id = ?", (id,))
        else:
            self._run("INSERT OR REPLACE INTO record VALUES (?, ?)", (id, body))

    # Channels

    def position(self, channel: int) -> tuple[int, int, int, int]:
        """Lines received, acknowledged and queued, and the bytes that wait."""
        with reading():
            row = self._run("SELECT received, acked FROM position WHERE channel = ?", (channel,))
            received, acked = row.fetchone() or (0, 0)
            query = "SELECT max(key), total(size) FROM outbox WHERE key BETWEEN ? AND ?"
            key, size = self._run(query, _span(channel)).fetchone()
            return received, acked, max(acked, (key or 0) & LAST_ROW), int(size)

    def put_position(self, channel: int, received: int, acked: int) -> None:
        self._run("INSERT OR REPLACE INTO position VALUES (?, ?, ?)", (channel, received, acked))

    def put_lines(self, channel: int, batch: Batch, entry: int | None) -> None:
        """With `entry`, the lines are the end of that row of a transcript."""
        stored = (None, None) if entry else (crc32(batch.data), batch.data)
        self._run(
            "INSERT INTO outbox VALUES (?, ?, ?, ?, ?, ?)",
            (channel << ROW_BITS | batch.last, batch.count, len(batch.data), entry, *stored),
        )

    def put_replay(self, channel: int, queued: int, session: int, marks: bool) -> tuple[int, int]:
        """Queue a whole transcript after line `queued`. Gives its lines and bytes."""
        self._run(
            "INSERT INTO outbox SELECT ? + sum(count) OVER (ORDER BY key), count, size, key, NULL, "
            "NULL FROM transcript WHERE key BETWEEN ? AND ? AND mark <= ?",
            (channel << ROW_BITS | queued, *_span(session), marks),
        )
        query = "SELECT total(count), total(size) FROM outbox WHERE key BETWEEN ? AND ?"
        count, size = self._run(query, _span(channel, queued + 1)).fetchone()
        return int(count), int(size)

    def read(self, channel: int, seq: int) -> Batch:
        """Queued lines, among them line `seq`."""
        parts: list[bytes] = []
        first = 0  # the number of the first line in `parts`
        after = 0  # and of the one that would follow them
        size = 0
        with reading():
            for key, count, own, crc, data in self._run(
                "SELECT o.key, o.count, o.size, coalesce(o.crc, t.crc), coalesce(o.data, t.data) "
                "FROM outbox o LEFT JOIN transcript t ON t.key = o.entry "
                "WHERE o.key BETWEEN ? AND ? ORDER BY o.key",
                _span(channel, seq),
            ):
                start = (key & LAST_ROW) - count + 1
                if parts and start != after:
                    break
                first = first or start
                after = start + count
                parts.append(_checked(data, crc)[-own:])
                if (size := size + own) >= READ_BYTES:
                    break
        if not parts or first > seq:
            raise Damaged(f"message {seq} of a link or run is missing")
        return Batch(first, after - first, b"".join(parts))

    def trim(self, channel: int, acked: int) -> int:
        """Delete acknowledged lines. Gives their bytes."""
        span = _span(channel, 0, acked)
        query = "SELECT total(size) FROM outbox WHERE key BETWEEN ? AND ?"
        (size,) = self._run(query, span).fetchone()
        self._run("DELETE FROM outbox WHERE key BETWEEN ? AND ?", span)
        return int(size)

    def drop_channel(self, channel: int) -> None:
        self._run("DELETE FROM outbox WHERE key BETWEEN ? AND ?", _span(channel))
        self._run("DELETE FROM position WHERE channel = ?", (channel,))

    # Transcripts

    def put_entry(self, session: int, now: float, mark: bool, count: int, data: bytes) -> int:
        """Append to a transcript. Gives the row's key."""
        query = "SELECT max(key) FROM transcript WHERE key BETWEEN ? AND ?"
        (last,) = self._run(query, _span(session)).fetchone()
        # The floor keeps keys rising after pruning, for a reader that has kept its place.
        key = max(last or session << ROW_BITS, self._erased_keys.pop(session, 0)) + 1
        self._run(
            "INSERT INTO transcript VALUES (?, ?, ?, ?, ?, ?, ?)",
            (key, int(now), mark, count, len(data), crc32(data), data),
        )
        return key

    def transcript_after(self, session: int, key: int) -> tuple[int, bytes]:
        """The batch that follows row `key` (0 at first), or none yet, and the key to go on from."""
        first, last = _span(session)
        parts: list[bytes] = []
        size = 0
        with reading():
            query = "SELECT key, crc, data FROM transcript WHERE key > ? AND key <= ? ORDER BY key"
            for found, crc, data in self._run(query, (key or first, last)):
                key = found
                parts.append(_checked(data, crc))
                if (size := size + len(data)) >= READ_BYTES:
                    break
        return key, b"".join(parts)

    def oldest_entry_time(self, session: int) -> int | None:
        query = "SELECT time FROM transcript WHERE key BETWEEN ? AND ? ORDER BY key LIMIT 1"
        row = self._run(query, _span(session)).fetchone()
        return row[0] if row else None

    def erase(self, session: int, last: int = LAST_ROW) -> None:
        """Delete a transcript's rows up to `last`. Outboxes get a copy of what they still need."""
        span = _span(session, 0, last & LAST_ROW)
        self._run(
            "UPDATE outbox SET (crc, data, entry) = (SELECT crc, data, NULL FROM transcript "
            "WHERE key = entry) WHERE entry BETWEEN ? AND ?",
            span,
        )
        self._run("DELETE FROM transcript WHERE key BETWEEN ? AND ?", span)

    def prune(self, session: int, before: float, most_bytes: int) -> int:
        """Delete some of a transcript's oldest rows: those older than `before`, or else about
        `most_bytes`. Gives the bytes deleted."""
        query = (
            "SELECT key, time, size FROM transcript WHERE key BETWEEN ? AND ? ORDER BY key LIMIT ?"
        )
        last = 0
        freed = 0
        for key, time, size in self._run(query, (*_span(session), PRUNE_ROWS)):
            if time >= before and freed >= most_bytes:
                break
            last = key
            freed += size
        if last:
            self.erase(session, last)
            self._remember_erased(session, last)
        return freed

    def _remember_erased(self, session: int, key: int) -> None:
        self._erased_keys[session] = key
        if len(self._erased_keys) > MAX_ERASED_KEYS:
            del self._erased_keys[next(iter(self._erased_keys))]

    def transcript_bytes(self, at_least: int) -> int:
        """The space that transcripts take, or 0 if that is surely under `at_least`."""
        pages, free, page = (
            self._run(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        if (pages - free) * page < at_least:
            return 0
        (own,) = self._run("SELECT total(size) FROM outbox WHERE entry IS NULL").fetchone()
        return int((pages - free) * page - own)


class JournalOutbox(Outbox):
    """The latest lines from memory, and any others from the journal."""

    def __init__(self, journal: Journal, channel: int) -> None:
        super().__init__()
        self._journal = journal
        self._channel = channel

    def read(self, seq: int) -> Batch:
        cached = super().read(seq) if self.size else None
        if cached and cached.seq <= seq <= cached.last:
            return cached
        return self._journal.read(self._channel, seq)
