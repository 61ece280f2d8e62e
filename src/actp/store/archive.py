"""The server's sessions, in a table of their own, so that those not in use can stay on the disk."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from actp.core.records import Session
from actp.core.states import State
from actp.core.tables import Cursor, Query
from actp.store import upgrade
from actp.store.journal import Damaged, decode_record, encode_record, reading
from actp.store.usage import UsageJournal

VERSION = 3  # 2 kept sessions among the other records, with flags in place of a state
PAGE_ROWS = 256
LAST_CHARACTER = "\U0010ffff"

# Every column but `oldest` repeats something in `body`, to find it by.
_SCHEMA = """
BEGIN;
CREATE TABLE IF NOT EXISTS session (
    id INTEGER PRIMARY KEY, agent TEXT, name TEXT, alias TEXT, user TEXT, label TEXT, scope BLOB,
    updated REAL, listed, in_use, prompted, given_title TEXT,
    oldest REAL,  -- no row of its transcript is older; NULL if there are none
    body BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS session_name ON session (name, agent);
CREATE INDEX IF NOT EXISTS session_alias ON session (alias, agent) WHERE alias != name;
CREATE INDEX IF NOT EXISTS session_label ON session (label) WHERE label != '';
CREATE INDEX IF NOT EXISTS session_title ON session (given_title) WHERE given_title != '';
CREATE INDEX IF NOT EXISTS session_scope ON session (agent, scope);
CREATE INDEX IF NOT EXISTS session_newest ON session (updated, id, agent) WHERE listed;
CREATE INDEX IF NOT EXISTS session_users ON session (user, updated, id, agent) WHERE listed;
CREATE INDEX IF NOT EXISTS session_in_use ON session (id) WHERE in_use;
CREATE INDEX IF NOT EXISTS session_unused ON session (updated) WHERE NOT prompted AND NOT in_use;
CREATE INDEX IF NOT EXISTS session_oldest ON session (oldest) WHERE oldest IS NOT NULL;
CREATE INDEX IF NOT EXISTS session_stalest ON session (updated) WHERE oldest IS NOT NULL;
COMMIT;
"""
_PUT = """
INSERT INTO session VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (id) DO UPDATE SET
    given_title = excluded.given_title,
    alias = excluded.alias, label = excluded.label, scope = excluded.scope,
    updated = excluded.updated, listed = excluded.listed, in_use = excluded.in_use,
    prompted = excluded.prompted, oldest = coalesce(oldest, excluded.oldest), body = excluded.body
"""


class _Head(msgspec.Struct):
    type: str
    state: str = ""


_decode_head = msgspec.msgpack.Decoder(_Head).decode
_decode_session = msgspec.msgpack.Decoder(Session).decode


class ArchiveJournal(UsageJournal):
    """The core's `Archive`."""

    version = VERSION
    damage: Damaged | None = None  # found by a read that the core made in the middle of a step

    def _prepare(self, path: str) -> None:
        super()._prepare(path)
        self._db.executescript(_SCHEMA)

    def put_record(self, id: int, body: bytes | None) -> None:
        if body is None:
            self._run("DELETE FROM session WHERE id = ?", (id,))
        elif (head := _decode_head(body)).type == "Session" and head.state:
            self._put_session(_decode_session(body), body)
            return
        super().put_record(id, body)

    def _put_session(self, session: Session, body: bytes) -> None:
        scope = (session.user, session.cwd, session.folders, session.sandbox)
        row = (
            session.id,
            session.agent,
            session.client_session_id,
            session.agent_session_id,
            session.user,
            session.label,
            msgspec.msgpack.encode(scope),
            session.updated_at,
            not session.parent and session.state != State.EXPIRED,
            bool(session.run or session.watchers),
            bool(session.prompted or session.last_turn or session.parent or session.job),
            session.title if session.title_given else "",
            None if session.parent else session.created_at,
            body,
        )
        self._run(_PUT, row)

    def upgrade_sessions(self) -> None:
        """Move the sessions of an older format into their table, in one transaction."""
        with reading():
            bodies = self._run("SELECT id, body FROM record").fetchall()
            old = {id: body for id, body in bodies if _decode_head(body).type == "Session"}
            if not old:
                return
            others = {id: decode_record(body) for id, body in bodies if id not in old}
            with self:
                for id, body in old.items():
                    session = upgrade.session_from_format_2(body, others)
                    self._put_session(session, encode_record(session))
                    super().put_record(id, None)
                for run in upgrade.prompted_runs(others.values()):
                    super().put_record(run.id, encode_record(run))

    # Reading

    def _sessions(self, clause: str, values: Sequence[object] = ()) -> list[Session]:
        try:
            with reading():
                rows = self._run(f"SELECT body FROM session {clause}", values)
                return [_decode_session(body) for (body,) in rows]
        except Damaged as damage:
            self.damage = damage
            raise

    def _first(self, clause: str, *values: object) -> Session | None:
        return next(iter(self._sessions(f"{clause} LIMIT 1", values)), None)

    def sessions_in_use(self) -> list[Session]:
        return self._sessions("WHERE in_use")

    def by_id(self, id: int) -> Session | None:
        return self._first("WHERE id = ?", id)

    def by_name(self, agent: str, name: str) -> Session | None:
        return self._first("INDEXED BY session_name WHERE name = ? AND agent = ?", name, agent)

    def by_alias(self, agent: str, alias: str) -> Session | None:
        clause = "INDEXED BY session_alias WHERE alias = ? AND agent = ? AND alias != name"
        return self._first(clause, alias, agent)

    def highest_id(self) -> int:
        newest = self._first("ORDER BY id DESC")
        return newest.id if newest else 0

    def one_of_each_scope(self, agent: str) -> Iterator[Session]:
        query = "SELECT scope, id FROM session WHERE agent = ? AND scope > ? ORDER BY scope LIMIT 1"
        scope = b""
        while True:
            with reading():
                row = self._run(query, (agent, scope)).fetchone()
            if row is None:
                return
            scope, id = row
            yield from self._sessions("WHERE id = ?", (id,))

    def newest(self, query: Query) -> Iterator[Session]:
        index = "session_users" if query.user else "session_newest"
        tests = ["listed", "(updated, id) < (?, ?)"]
        values: list[object] = []
        for column, wanted in (("user", query.user), ("agent", query.agent)):
            if wanted:
                tests.append(f"{column} = ?")
                values.append(wanted)
        if query.prefix:
            index = "session_name"
            tests.append("name BETWEEN ? AND ?")
            values += [query.prefix, query.prefix + LAST_CHARACTER]
        if query.title:
            index = "session_title"
            tests.append("given_title = ? AND given_title != ''")
            values.append(query.title)
        if query.label:
            index = "session_label"
            tests.append("label = ? AND label != ''")
            values.append(query.label)
        clause = (
            f"INDEXED BY {index} WHERE {' AND '.join(tests)} "
            f"ORDER BY updated DESC, id DESC LIMIT {PAGE_ROWS}"
        )
        after = query.after or Cursor(float("inf"), 0)
        while page := self._sessions(clause, [*after, *values]):
            yield from page
            after = Cursor.of(page[-1])

    # For pruning

    def never_prompted(self, before: float, limit: int) -> list[int]:
        return self._ids("NOT prompted AND NOT in_use AND updated < ? LIMIT ?", before, limit)

    def with_rows_older_than(self, before: float, limit: int) -> list[int]:
        return self._ids("oldest < ? LIMIT ?", before, limit)

    def stalest_with_rows(self, limit: int) -> list[int]:
        return self._ids("oldest IS NOT NULL ORDER BY updated LIMIT ?", limit)

    def _ids(self, clause: str, *values: object) -> list[int]:
        with reading():
            return [id for (id,) in self._run(f"SELECT id FROM session WHERE {clause}", values)]

    def prune(self, session: int, before: float, most_bytes: int) -> int:
        freed = super().prune(session, before, most_bytes)
        oldest = self.oldest_entry_time(session)
        self._run("UPDATE session SET oldest = ? WHERE id = ?", (oldest, session))
        return freed


def salvage_sessions(path: str) -> Iterator[Session]:
    """The sessions that a journal still shows, even a damaged one, so that they keep owners."""
    read_only = Path(path).absolute().as_uri() + "?mode=ro"
    for table in ("session", "record"):
        with suppress(sqlite3.Error), closing(sqlite3.connect(read_only, uri=True)) as damaged:
            for (body,) in damaged.execute(f"SELECT body FROM {table}"):
                with suppress(msgspec.DecodeError, TypeError):
                    if (head := _decode_head(body)).type == "Session" and head.state:
                        yield _decode_session(body)
                    elif head.type == "Session":
                        yield upgrade.session_from_format_2(body, {})
