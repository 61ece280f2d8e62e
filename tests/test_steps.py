"""The log of steps beside the journal: what a kill, a torn write or a full disk leaves of it."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from actp.core.effects import Output
from actp.core.records import Session
from actp.core.states import State
from actp.store.archive import VERSION, ArchiveJournal, salvage_sessions
from actp.store.journal import Unwritable, encode_record
from actp.store.steps import LOG_BYTES, LOG_SUFFIX, LONG_BYTES, Step, StepJournal

LINK, OTHER, SESSION = 1, 2, 3


def said(*words, to=(LINK,), acked=0):
    output = Output(to, [word.encode() for word in words], SESSION)
    return Step(1.0, 9, {LINK: (0, acked)}, {}, [output])


def history(journal):
    return b"".join(journal.transcript(SESSION)).decode().split()


@pytest.fixture
def reopen(tmp_path):
    """Opens the journal as the next server would, after a kill."""
    opened = []

    def reopen(log=None):
        if opened:
            opened.pop().close()
        if log is not None:
            reopen.log.write_bytes(log)
        opened.append(journal := StepJournal(str(tmp_path / "journal.db")))
        journal.recover()
        return journal

    reopen.log = tmp_path / f"journal.db{LOG_SUFFIX}"
    yield reopen
    opened.pop().close()


def test_a_log_that_is_cut_anywhere_gives_its_whole_steps(reopen, tmp_path):
    journal, ends = reopen(), []
    for word in "abc":
        journal.append(said(word))
        ends.append(reopen.log.stat().st_size)
    journal.close()
    log, tables = reopen.log.read_bytes(), (tmp_path / "journal.db").read_bytes()
    for size in range(0, len(log) + 1, 3):
        (tmp_path / "journal.db").write_bytes(tables)
        journal = reopen(log[:size])
        assert history(journal) == list("abc"[: sum(end <= size for end in ends)])
        journal.close()


def test_a_kill_between_a_fold_and_the_emptying_of_the_log_repeats_nothing(reopen):
    journal = reopen()
    journal.append(said("a"))
    spent = reopen.log.read_bytes()
    journal.fold()
    journal = reopen(spent)
    journal.append(said("b"))
    assert history(reopen()) == ["a", "b"]


def test_a_log_does_not_count_if_a_power_cut_took_the_fold_before_it(reopen, tmp_path):
    journal = reopen()
    journal.sync()
    synced = (tmp_path / "journal.db").read_bytes()
    journal.fold(said("lost"))
    journal.append(said("stray"))
    journal.close()
    (tmp_path / "journal.db").write_bytes(synced)
    assert history(reopen()) == []


def test_lines_keep_their_numbers_though_they_are_merged_or_never_stored(reopen):
    journal = reopen()
    for step in said("a"), said("b", to=(LINK, OTHER)), said("c", acked=2), said("d", acked=2):
        journal.append(step)
    journal = reopen()
    late, other = journal.read(LINK, 3), journal.read(OTHER, 1)
    assert (late.seq, late.data, other.data) == (3, b"c\nd\n", b"b\n")
    assert journal.stored_position(LINK).stored == len(late.data)
    assert history(journal) == list("abcd")


def test_with_no_room_to_fold_a_history_is_still_whole_and_no_step_is_lost(reopen):
    journal = reopen()
    journal.append(said("a" * 20_000))
    journal._db.execute("PRAGMA max_page_count = 1")
    with pytest.raises(Unwritable):
        journal.fold(said("refused"))
    journal.append(said("b"))
    assert history(journal) == history(reopen()) == ["a" * 20_000, "b"]


def test_the_log_is_private(reopen):
    reopen()
    assert reopen.log.stat().st_mode & 0o077 == 0


def test_a_journal_of_format_1_opens_whole(reopen, tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.db")) as db:
        db.executescript(Path(__file__).with_name("journal-1.sql").read_text())
    journal = reopen()
    records = {type(record).__name__: record for record in journal.records()}
    link, [session] = records["Link"], journal.sessions_in_use()
    assert (session.state, session.turns[0].link) == (State.RUNNING, link.id)
    assert (session.client_session_id, session.user, records["Request"].method) == (
        "s",
        "ann",
        "session/prompt",
    )
    journal.append(Step(1.0, 9, {}, {}, [Output((link.id,), [b"after"], session.id)]))
    at = reopen().stored_position(link.id)
    journal = reopen()
    for data in b"".join(journal.transcript(session.id)), journal.read(link.id, at.acked + 1).data:
        assert data.count(b"before") == 1 and data.endswith(b"\nafter\n")
    assert journal._db.execute("PRAGMA user_version").fetchone() == (VERSION,)


@pytest.mark.parametrize("folder", ["plain", "C# work", "what?", "50%25"])
def test_owners_are_salvaged_whatever_the_folder_is_called(tmp_path, folder):
    """SQLite opens a file read-only by URI, in which these characters have meanings."""
    (tmp_path / folder).mkdir()
    path = str(tmp_path / folder / "journal.db")
    names = dict.fromkeys(("agent", "client_session_id", "agent_session_id", "token", "cwd"), "x")
    session = Session(
        id=SESSION, user="owner", state=State.STOPPED, created_at=0, updated_at=0, **names
    )
    with closing(ArchiveJournal(path)) as journal, journal:
        journal.put_record(SESSION, encode_record(session))
    assert [found.user for found in salvage_sessions(path)] == ["owner"]


def test_a_long_prompt_that_its_agent_has_acknowledged_is_stored_once(reopen):
    journal, image = reopen(), "x" * LOG_BYTES
    assert journal.has_room_for(len(image))
    journal.append(said(image))
    assert not journal.has_room_for(len(image))
    journal.append(said("answer", to=(OTHER,), acked=1))
    assert journal.unfolded.count == 2
    journal = reopen()
    assert history(journal) == [image, "answer"]
    assert journal.stored_position(LINK).stored == 0
    assert journal.has_room_for(len(image))


def test_the_log_is_folded_at_its_limit_though_it_holds_a_long_step(reopen):
    journal, word = reopen(), "x" * (LONG_BYTES - 1)
    journal.append(said("x" * LOG_BYTES))
    sizes = []
    for _ in range(2 * LOG_BYTES // LONG_BYTES):
        journal.append(said(word))
        sizes.append(reopen.log.stat().st_size)
    assert max(sizes) < 2 * LOG_BYTES + 2 * LONG_BYTES
    assert len(history(reopen())) == len(sizes) + 1
