"""The state folder: its lock, and its journal, which is set aside if it is damaged."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
from msgspec.structs import replace

from actp.core.policy import Rules
from actp.core.records import JobReport, Session
from actp.core.states import State
from actp.errors import ActpError
from actp.server.engine import Engine
from actp.store.archive import ArchiveJournal, salvage_sessions
from actp.store.journal import Damaged, Unwritable, encode_record
from actp.store.steps import LOG_SUFFIX, StepJournal
from actp.system.processes import boot_id

log = logging.getLogger(__name__)

JOURNAL = "journal.db"
KEEPERS = "keepers"  # the folder of their sockets
DAMAGED = "journal.damaged-"


@contextmanager
def claim(state_dir: str) -> Iterator[None]:
    """Be the only server of this folder. Raises ActpError."""
    lock = filelock.FileLock(Path(state_dir, "server.lock"), timeout=0, mode=0o600)
    try:
        for folder in (state_dir, os.path.join(state_dir, KEEPERS)):
            os.makedirs(folder, 0o700, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ActpError(
            f"a server is already running on {state_dir}. See `actp status`; use `actp restart` "
            "or `actp stop`, or set ACTP_HOME to run another."
        ) from None
    except OSError as error:
        raise ActpError(f"cannot use {state_dir}: {error.strerror}; check state_dir") from None
    try:
        yield
    finally:
        lock.release()


def open_engine(rules: Rules) -> Engine:
    """Raises ActpError."""
    state_dir = rules.server.state_dir
    try:
        try:
            return _open(rules)
        except Damaged as damage:
            set_aside(state_dir, damage)
            return _open(rules)
    except (Unwritable, OSError) as error:
        message = (
            f"cannot write the journal in {state_dir}: {error}. Free some space and try again."
        )
        raise ActpError(message) from None


def _open(rules: Rules) -> Engine:
    journal = StepJournal(os.path.join(rules.server.state_dir, JOURNAL))
    try:
        engine = Engine(journal, rules, time.time(), boot_id())
    except BaseException:
        journal.close()
        raise
    if engine.power_cut:
        log.warning("this machine went down without warning; ending the links that were attached")
    return engine


def set_aside(state_dir: str, damage: Damaged) -> None:
    """Start a new journal that knows only who owns which session. The old one must be closed."""
    path = os.path.join(state_dir, JOURNAL)
    aside = os.path.join(state_dir, f"{DAMAGED}{time.strftime('%Y%m%d-%H%M%S')}.db")
    for suffix in ("", "-wal", LOG_SUFFIX):
        with suppress(FileNotFoundError):
            os.replace(path + suffix, aside + suffix)
    kept = 0
    journal = ArchiveJournal(path)
    with journal:
        for session in salvage_sessions(aside):
            journal.put_record(session.id, encode_record(_stopped(session)))
            kept += 1
        journal.put_fact("reserved_id", journal.highest_id())
    journal.close()
    log.error(
        "the journal is damaged (%s), and is kept as %s. Its links have ended. The owners of %d "
        "sessions were saved; load a session to get its history from the agent.",
        damage,
        aside,
        kept,
    )


def _ended(report: JobReport, session: Session) -> JobReport:
    if report.outcome:
        return report
    turn = session.last_turn.id if session.last_turn else 0
    return replace(report, outcome="failed", error="the server's journal was damaged", turn=turn)


def _stopped(session: Session) -> Session:
    """What is left of a session without its run, its links and its transcript."""
    return replace(
        session,
        state=State.EXPIRED if session.state == State.EXPIRED else State.STOPPED,
        run=0,
        watchers=(),
        turns=(),
        activity="idle",
        job=session.job and _ended(session.job, session),
        setup_requests=(),
        replay_to=None,
        truncated=True,
    )


def damage_note(state_dir: str) -> str:
    aside = sorted(Path(state_dir).glob(DAMAGED + "*.db"))
    return f"a damaged journal was set aside as {aside[-1]}; delete it when done" if aside else ""
