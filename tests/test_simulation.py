"""Once and in order, one answer a question and a request, and no leak between users."""

from collections import Counter

import pytest
from msgspec.structs import force_setattr
from support.simulation import World

from actp.core import idling


@pytest.mark.parametrize("first", [0, 30])
def test_the_promises_hold_when_any_step_can_crash_drop_or_duplicate(first, caplog):
    totals = sum((World(seed).run() for seed in range(first, first + 30)), Counter())
    for event in (
        "crash",
        "torn",
        "not emptied",
        "full",
        "answer",
        "set_mode",
        "dormant",
        "stream",
        "session/prompt",
        "session/load",
    ):
        assert totals[event, True] > 30, f"the simulation hardly reached {event}"
    assert totals["session/load", False]  # other users' sessions were tried
    assert all("the disk is full" in record.message for record in caplog.records)


def test_it_fails_when_the_commit_is_moved_after_the_send():
    with pytest.raises(AssertionError, match=r"lost|twice|forgot"):
        for seed in range(5):
            World(seed, commit_late=True).run()


def test_it_fails_when_a_change_misses_the_journal(monkeypatch):
    def unobserved(board, run):
        force_setattr(run, "keeper_pid", run.keeper_pid + 1)

    monkeypatch.setattr(idling, "review", unobserved)
    with pytest.raises(AssertionError, match="not stored"):
        World(1).run()
