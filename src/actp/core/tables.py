"""The records in memory, and what has changed in them since the last commit.

Sessions are kept for ever, so only those in use are in memory. The others are read from the
archive when something names them, and dropped again by `evict`.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import force_setattr

from actp.config.budgets import DAY_SECONDS, day_of
from actp.core.records import (
    OBSERVER,
    AnyRecord,
    Held,
    Job,
    Link,
    Question,
    Request,
    Run,
    Session,
    Usage,
)
from actp.core.states import State

# Ids start again from 1 after this one. Some JSON-RPC libraries read an id as a 32-bit integer,
# and the journal's keys have no room for more.
MAX_ID = 2**31 - 1

R = TypeVar("R", bound=AnyRecord)


class Cursor(NamedTuple):
    """A place in the list, which runs from the greatest cursor to the least."""

    updated_at: float
    id: int

    @classmethod
    def of(cls, session: Session) -> Self:
        return cls(session.updated_at, session.id)

    @classmethod
    def parse(cls, written: str) -> Self:
        """Raises ValueError."""
        moment, _, id = written.partition("_")
        cursor = cls(float(moment), int(id))
        if not math.isfinite(cursor.updated_at) or not 0 <= cursor.id <= MAX_ID:
            raise ValueError(written)
        return cursor

    def __str__(self) -> str:
        return f"{self.updated_at!r}_{self.id}"


@dataclass(frozen=True)
class Query:
    """Which sessions to list. An empty field matches every session."""

    user: str = ""
    agent: str = ""
    prefix: str = ""  # of the name
    title: str = ""  # that its user gave it
    label: str = ""
    after: Cursor | None = None

    def matches(self, session: Session) -> bool:
        return (
            self.user in ("", session.user)
            and self.agent in ("", session.agent)
            and (not self.title or (session.title_given and session.title == self.title))
            and self.label in ("", session.label)
            and session.client_session_id.startswith(self.prefix)
            and (self.after is None or Cursor.of(session) < self.after)
        )


class Archive(Protocol):
    """Every stored session. For one that is in memory, its copy may be out of date."""

    def by_id(self, id: int) -> Session | None: ...

    def by_name(self, agent: str, name: str) -> Session | None: ...

    def by_alias(self, agent: str, alias: str) -> Session | None: ...

    def newest(self, query: Query) -> Iterator[Session]:
        """Root sessions that have not expired, newest first."""

    def one_of_each_scope(self, agent: str) -> Iterator[Session]:
        """One session for each combination of user, folders and sandbox."""

    def highest_id(self) -> int: ...

    def tokens_by_account(self, since: float) -> dict[str, int]: ...


class Tables:
    def __init__(self, archive: Archive, records: Iterable[AnyRecord], last_id: int) -> None:
        self.links: dict[int, Link] = {}
        self.runs: dict[int, Run] = {}
        self.sessions: dict[int, Session] = {}  # those with a run or a watcher, and lately used
        self.requests: dict[int, Request] = {}
        self.questions: dict[int, Question] = {}
        self.held: dict[int, Held] = {}
        self.jobs: dict[int, Job] = {}
        self._tables: dict[type, dict[int, Any]] = {
            Link: self.links,
            Run: self.runs,
            Session: self.sessions,
            Request: self.requests,
            Question: self.questions,
            Held: self.held,
            Job: self.jobs,
        }
        self.changed: dict[int, AnyRecord | None] = {}  # None for one that is deleted
        self.usage: list[Usage] = []  # of the open step
        self.undo_log: list[Callable[[], object]] = []
        self._archive = archive
        self._by_name: dict[tuple[str, str], Session] = {}
        # So that whoever still holds an evicted session holds the only object for it.
        self._alive: WeakValueDictionary[int, Session] = WeakValueDictionary()
        self._deleted_sessions: set[int] = set()  # the archive may still have them
        self._spent: Counter[str] = Counter()  # tokens by account, on `_spent_day`
        self._spent_day = -1
        self.last_id = last_id
        self._highest_id = max(last_id, archive.highest_id())
        for record in sorted(records, key=self._age_order):
            self._insert(record)
            asked = record.asked if isinstance(record, Question) else ()
            self._highest_id = max(self._highest_id, record.id, *asked)

    def _age_order(self, record: AnyRecord) -> int:
        return (record.id - self.last_id - 1) % MAX_ID

    def new_id(self) -> int:
        while True:
            id = self.last_id % MAX_ID + 1
            self.last_id = id
            if id > self._highest_id:
                self._highest_id = id
                return id
            if not self._is_taken(id):
                return id

    def _is_taken(self, id: int) -> bool:
        return (
            id in self.changed
            or id in self._deleted_sessions
            or any(id in table for table in self._tables.values())
            or any(id in question.asked for question in self.questions.values())
            or self._archive.by_id(id) is not None
        )

    # Changes

    def add(self, record: R) -> R:
        self._insert(record)
        self.changed[record.id] = record
        self.undo_log.append(partial(self._remove, record))
        return record

    def delete(self, record: AnyRecord) -> None:
        self._remove(record)
        self.undo_log.append(partial(self._restore, record))

    def _observe(self, record: AnyRecord, field: str, before: object) -> None:
        if type(record) is Session and record.id not in self.sessions:
            self._insert(record)
        self.changed[record.id] = record
        self.undo_log.append(partial(force_setattr, record, field, before))

    def _insert(self, record: AnyRecord) -> None:
        self._tables[type(record)][record.id] = record
        record.__dict__[OBSERVER] = self._observe
        if type(record) is Session:
            self._alive[record.id] = self._by_name[record.agent, record.client_session_id] = record

    def _remove(self, record: AnyRecord) -> None:
        self._tables[type(record)].pop(record.id, None)
        del record.__dict__[OBSERVER]
        self.changed[record.id] = None
        if type(record) is Session:
            self._by_name.pop((record.agent, record.client_session_id), None)
            self._deleted_sessions.add(record.id)

    def _restore(self, record: AnyRecord) -> None:
        self._insert(record)
        self.changed[record.id] = record
        self._deleted_sessions.discard(record.id)

    def undo(self, keep: int) -> None:
        """Take back every change after the first `keep` of this step."""
        while len(self.undo_log) > keep:
            self.undo_log.pop()()

    # Usage

    def add_usage(self, usage: Usage) -> None:
        self.usage.append(usage)
        self.undo_log.append(self.usage.pop)
        if usage.total_tokens:
            spent = self.spent_on_day(usage.time)
            added = {usage.account: usage.total_tokens}
            spent.update(added)
            self.undo_log.append(partial(spent.subtract, added))

    def spent_on_day(self, now: float) -> Counter[str]:
        """Each account's tokens. The archive is read before the day's first are added."""
        if (day := day_of(now)) != self._spent_day:
            self._spent = Counter(self._archive.tokens_by_account(day * DAY_SECONDS))
            self._spent_day = day
        return self._spent

    # Sessions

    def session(self, id: int) -> Session | None:
        if id in self.sessions or not id:
            return self.sessions.get(id)
        return self._keep(self._archive.by_id(id))

    def named(self, agent: str, name: str) -> Session | None:
        """The session that clients know as `name`."""
        return self._by_name.get((agent, name)) or self._keep(self._archive.by_name(agent, name))

    def aliased(self, agent: str, alias: str) -> Session | None:
        """A session that the agent knows as `alias`, and clients by another id."""
        for session in self.sessions.values():
            if (
                session.agent_session_id == alias
                and session.agent == agent
                and session.client_session_id != alias
            ):
                return session
        found = self._keep(self._archive.by_alias(agent, alias))
        return found if found and found.agent_session_id == alias else None

    def root(self, session: Session) -> Session:
        return self.session(session.parent) or session

    def job_of(self, session: Session) -> Job | None:
        """Its job, until that ends."""
        if session.job is None or session.job.outcome:
            return None
        return next((job for job in self.jobs.values() if job.session == session.id), None)

    def has_working_subagent(self, root: Session) -> bool:
        """For a live session."""
        live = (self.sessions[id] for id in self.runs[root.run].sessions.values())
        return any(session.parent == root.id and session.working for session in live)

    def newest(self, query: Query) -> Iterator[Session]:
        """Root sessions that have not expired, newest first, read as they are needed.

        Finish with it before anything changes.
        """
        roots = (s for s in self.sessions.values() if not s.parent and s.state != State.EXPIRED)
        in_memory = sorted(filter(query.matches, roots), key=Cursor.of, reverse=True)
        skipped = self.sessions.keys() | self._deleted_sessions
        stored = (s for s in self._archive.newest(query) if s.id not in skipped)
        return heapq.merge(in_memory, map(self._track, stored), key=Cursor.of, reverse=True)

    def one_of_each_scope(self, agent: str) -> Iterator[Session]:
        """Whoever may use all of these may use every session of the agent."""
        yield from [session for session in self.sessions.values() if session.agent == agent]
        yield from self._archive.one_of_each_scope(agent)

    def _track(self, stored: Session) -> Session:
        stored.__dict__[OBSERVER] = self._observe
        return self._alive.setdefault(stored.id, stored)

    def _keep(self, stored: Session | None) -> Session | None:
        if stored is None or stored.id in self._deleted_sessions:
            return None
        session = self._track(stored)
        self._insert(session)
        return session

    def evict(self) -> None:
        """Drop the sessions that are not in use. The archive must have every committed change."""
        self._deleted_sessions.intersection_update(self.changed)
        for session in list(self.sessions.values()):
            if not (session.run or session.watchers or session.id in self.changed):
                del self.sessions[session.id]
                del self._by_name[session.agent, session.client_session_id]
