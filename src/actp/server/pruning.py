"""Keeps the journal within its limits, a little in each step so that traffic never waits long."""

from msgspec.structs import replace

from actp.core.board import Board
from actp.core.effects import Erase
from actp.core.records import Session
from actp.store.journal import encode_record
from actp.store.steps import StepJournal

PRUNE_BYTES = 16 << 20  # in one step
PRUNE_SESSIONS = 50  # likewise
UNPROMPTED_SECONDS = 3600.0  # a session that was never prompted is kept this long after its use


def prune(board: Board, journal: StepJournal) -> bool:
    """True if there may be more to do. The journal's log must be folded."""
    with journal:
        trimmed = _trim_transcripts(board, journal)
    return _drop_unprompted(board, journal) or trimmed


def _drop_unprompted(board: Board, journal: StepJournal) -> bool:
    """Editors open a session for each new thread, and agents store none that is still empty."""
    in_use = {held.session for held in board.held.values()}
    in_use |= {request.session for request in board.requests.values()}
    due = set(journal.never_prompted(board.now - UNPROMPTED_SECONDS, PRUNE_SESSIONS)) - in_use
    for session in filter(None, map(board.session, due)):
        board.outputs.append(Erase(session.id))
        board.delete(session)
    return bool(due)


def _trim_transcripts(board: Board, journal: StepJournal) -> bool:
    """By age, and then by size, starting with the sessions that were used longest ago."""
    settings = board.rules.server
    before = board.now - settings.transcript_age
    excess = journal.transcript_bytes(settings.transcript_limit) - settings.transcript_limit
    due = journal.with_rows_older_than(before, PRUNE_SESSIONS)
    if excess > 0 and not due:
        due = journal.stalest_with_rows(PRUNE_SESSIONS)
    budget = PRUNE_BYTES
    for session in filter(None, map(board.session, due)):
        if freed := journal.prune(session.id, before, min(excess, budget)):
            _note_truncation(journal, session, before)
        excess -= freed
        budget -= freed
        if budget <= 0:
            break
    return bool(due)


def _note_truncation(journal: StepJournal, session: Session, before: float) -> None:
    """Stored in the same transaction as the loss, so that no replay can pass for whole."""
    session.truncated = True
    if session.updated_at < before and not session.run:
        # Most of the record, and only joining needs it.
        session.choices = replace(session.choices, offered=b"{}")
    journal.put_record(session.id, encode_record(session))
