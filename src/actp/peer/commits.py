"""Group commit: many changes share one transaction and one sync to the disk.

One transaction at most is being synced, on another thread. Changes made meanwhile gather in the
next, which is committed when that sync ends. Nobody may be told of a change before its sync.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from actp.errors import Refused
from actp.peer.store import Store
from actp.store.journal import Damaged, Unwritable

JOURNAL_ERRORS = (sqlite3.Error, Damaged, Unwritable)
STORAGE_ERROR = "ERR_STORAGE"

Publish = Callable[[], None]


class SyncFailed(Exception):
    """The disk may or may not hold the last commit.

    The node must stop. The system may have dropped the pages that it could not write, so a later
    sync that succeeds would prove nothing.
    """


@dataclass
class _Transaction:
    waiters: list[asyncio.Future[Refused | None]] = field(default_factory=list)

    def resolve(self, refusal: Refused | None) -> None:
        for waiter in self.waiters:
            if not waiter.cancelled():
                waiter.set_result(refusal)


@dataclass
class _Sync:
    transaction: _Transaction
    publish: Publish
    result: Future[None]


class GroupCommit:
    """`before_commit` makes a transaction's last writes, and returns what to call after its sync.

    `on_failure` gets a journal error after a rollback, or SyncFailed.
    """

    def __init__(
        self,
        store: Store,
        before_commit: Callable[[], Publish],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._store = store
        self._before_commit = before_commit
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "actp-sync")
        self._open: _Transaction | None = None
        self._sync: _Sync | None = None
        self._sync_failed = False

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Joins the open transaction, or begins one. Raises Refused if the journal fails.

        Only a journal error rolls back, so validate before changing anything.
        """
        if self._sync_failed:
            raise _not_synced()
        try:
            if self._open is None:
                self._store.__enter__()
                self._open = _Transaction()
                self._loop.call_soon(self._commit)
            yield
        except JOURNAL_ERRORS as error:
            self._roll_back(error)
            raise _not_written() from None

    async def synced(self) -> None:
        """Waits until every change so far is on the disk. Raises Refused if one is not."""
        if self._sync_failed:
            raise _not_synced()
        latest = self._open or (self._sync.transaction if self._sync else None)
        if latest is None:
            return
        waiter: asyncio.Future[Refused | None] = self._loop.create_future()
        latest.waiters.append(waiter)
        if refusal := await waiter:
            raise refusal

    def close(self) -> None:
        """Commits and syncs what is left, blocking until that is done."""
        self._finish_sync()
        self._commit()
        self._finish_sync()
        self._thread.shutdown()

    def _commit(self) -> None:
        transaction = self._open
        if transaction is None or self._sync:
            return
        try:
            publish = self._before_commit()
            self._store.__exit__(None, None, None)
        except JOURNAL_ERRORS as error:
            self._roll_back(error)
            return
        self._open = None
        result = self._thread.submit(self._store.sync_commits)
        self._sync = _Sync(transaction, publish, result)
        result.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._on_synced, result))

    def _on_synced(self, result: Future[None]) -> None:
        if self._sync and self._sync.result is result:
            self._finish_sync()
            self._commit()

    def _finish_sync(self) -> None:
        """Acts on the result of the current sync. Blocks if it is still running."""
        sync = self._sync
        if sync is None:
            return
        self._sync = None
        try:
            sync.result.result()
        except OSError as error:
            self._sync_failed = True
            sync.transaction.resolve(_not_synced())
            self._roll_back(SyncFailed(error.strerror or str(error)))
        else:
            sync.transaction.resolve(None)
            sync.publish()

    def _roll_back(self, error: Exception) -> None:
        transaction = self._open
        self._open = None
        if transaction:
            try:
                self._store.__exit__(None, error, None)
            except (Damaged, Unwritable) as translated:
                error = translated
            transaction.resolve(_not_written())
        # The owner will now read the journal again, and take all that it finds there as synced.
        self._finish_sync()
        self._on_failure(error)


def _not_written() -> Refused:
    message = "the node cannot write its journal, so this was not done. Free some disk space."
    return Refused(507, STORAGE_ERROR, message)


def _not_synced() -> Refused:
    message = (
        "the node's disk failed, so this may or may not be kept, and the node is stopping. Once it "
        "runs again, repeat the request with the same `message_id` or `task_id`."
    )
    return Refused(500, STORAGE_ERROR, message)
