"""Once and in order, one answer a question and a request, and no leak between users."""

from collections import Counter

import pytest
from support.simulation import World


@pytest.mark.parametrize("first", [0, 30])
def test_the_promises_hold_when_any_step_can_crash_drop_or_duplicate(first, caplog):
    totals = sum((World(seed).run() for seed in range(first, first + 30)), Counter())
    for event in (
        "crash",
        "torn",
        "not emptied",
        "full",
        "answer",
        "session/prompt",
        "session/load",
    ):
        assert totals[event, True] > 30, f"the simulation hardly reached {event}"
    assert totals["session/load", False]  # other users' sessions were tried
    assert not caplog.records


def test_it_fails_when_the_commit_is_moved_after_the_send():
    with pytest.raises(AssertionError, match=r"lost|twice|forgot"):
        for seed in range(5):
            World(seed, commit_late=True).run()
