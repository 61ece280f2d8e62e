"""What each session has changed in its folder, for `actp diff` and the chat page.

A session's baseline is a snapshot from just before its first prompt. Another is taken as it opens:
that one does the slow first reading of the folder while the user types, and stands in if the
server is restarted between the two.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import TypeVar

from actp.checkout.records import FileStat
from actp.checkout.workspace import Workspace
from actp.config.tokens import Token
from actp.core import events
from actp.core.records import Session
from actp.errors import ActpError
from actp.server.copies import Copies
from actp.server.sessions import Sessions
from actp.system.background import off_loop

log = logging.getLogger(__name__)

T = TypeVar("T")

BASELINE_SECONDS = 2.0  # the longest that a first prompt waits for it
MAX_SNAPSHOTS = 4  # at once, of sessions that have only opened


class Changes:
    """`files` and `patch` raise ActpError. Check first that the token may see the session.

    They cover the whole checkout, so they refuse a `viewer` whose workspaces hold only a part.
    """

    def __init__(self, copies: Copies, sessions: Sessions) -> None:
        self._copies = copies
        self._sessions = sessions
        self._tasks: set[asyncio.Task[None]] = set()
        self._awaited: set[int] = set()
        self._slots = asyncio.Semaphore(MAX_SNAPSHOTS)

    async def files(self, session: Session, viewer: Token | None = None) -> list[FileStat]:
        """Paths are relative to the top of the checkout."""
        return await off_loop(partial(self._read, session, viewer, Workspace.changed_files))

    async def patch(
        self,
        session: Session,
        path: str | None = None,
        stat: bool = False,
        viewer: Token | None = None,
    ) -> bytes:
        """As `git diff` prints it: of one file, or of all."""
        diff = partial(Workspace.diff, stat=stat, path=path)
        return await off_loop(partial(self._read, session, viewer, diff))

    def _read(
        self, session: Session, viewer: Token | None, read: Callable[[Workspace, str | None], T]
    ) -> T:
        checkout = self._copies.checkout_at(session.token, session.cwd)
        if checkout is None and self._copies.of_job(session) and not session.prompted:
            raise ActpError("this job has not started, so it has changed nothing")
        if checkout is None:
            raise ActpError(
                f"no changes are recorded in {session.cwd}, which is gone or is no Git checkout"
            )
        if viewer and viewer.name != session.token:
            granted = self._copies.checkout_at(viewer.name, session.cwd)
            if not (granted and checkout.folder.is_relative_to(granted.folder)):
                raise ActpError(f"token {viewer.name} may use only a part of this checkout")
        # A job has no marks, since its copy begins with one.
        marks = (_mark(session, moment) for moment in ("prompted", "opened"))
        return read(checkout, next(filter(checkout.has_mark, marks), None))

    def observe(self, event: events.Event) -> None:
        if isinstance(event, events.SessionOpened) and not event.session.prompted:
            if self._copies.of_job(event.session):
                return
            self._sessions.expect_baseline(event.session)  # at once, or a prompt could be faster
            self._start(self._opened(event.session))
        elif isinstance(event, events.BaselineAwaited) and event.session.id not in self._awaited:
            self._awaited.add(event.session.id)
            self._start(self._before_first_prompt(event.session))

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _opened(self, session: Session) -> None:
        with suppress(ActpError, OSError):
            if not await off_loop(partial(self._copies.checkout_at, session.token, session.cwd)):
                self._sessions.baseline_taken(session)  # there is none to take
                return
            async with self._slots:
                await off_loop(partial(self._take, session, "opened"))

    async def _before_first_prompt(self, session: Session) -> None:
        taking = asyncio.ensure_future(off_loop(partial(self._take, session, "prompted")))
        await asyncio.wait([taking], timeout=BASELINE_SECONDS)
        self._awaited.discard(session.id)
        self._sessions.baseline_taken(session)

    def _take(self, session: Session, moment: str) -> None:
        try:
            if checkout := self._copies.checkout_at(session.token, session.cwd):
                checkout.mark(_mark(session, moment))
        except (ActpError, OSError) as error:
            log.warning("cannot record a session's changes in %r: %s", session.cwd, error)


def _mark(session: Session, moment: str) -> str:
    return f"{moment} {session.agent} {session.client_session_id}"
