"""Stores level off, and keep all that is needed. The limits here are far below the real ones."""

import os

import pytest
from support.copies import LINES, Pair, commit, contents, git, write

from actp.checkout import apply, copy, marks, pruning, receiving
from actp.checkout.records import Label
from actp.checkout.workspace import Workspace

BYTES = 100_000


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.setattr(pruning, "CHECK_CALLS", 2)
    monkeypatch.setattr(pruning, "GROWTH", 0)
    monkeypatch.setattr(pruning, "SPARE_BYTES", 0)
    monkeypatch.setattr(apply, "UNDO_TURNS", 2)
    monkeypatch.setattr(marks, "KEPT_PUSHES", 1)
    monkeypatch.setattr(marks, "KEPT_MARKS", 2)
    monkeypatch.setattr(marks, "FOLLOWED_MARKS", 2)
    monkeypatch.setattr(copy, "RECENT_OBJECTS", 8)
    monkeypatch.setattr(receiving, "KNOWN_TREES", 3)
    pair = Pair(tmp_path).init({"a": LINES})
    pair.sync()
    return pair


def turns(pair, count):
    for _ in range(count):
        write(pair.here, {"users": os.urandom(BYTES)})
        pair.push()
        write(pair.there, {"agents": os.urandom(BYTES)})
        pair.pull(label=Label("s", os.urandom(4).hex()))


def size(store):
    return sum(path.stat().st_size for path in store.glob("objects/*/*"))


def test_both_stores_level_off_and_diff_and_undo_still_work(pair):
    stores = (pair.root / "store", pair.copy.objects.parent)
    pair.copy.mark("s")
    turns(pair, 6)
    earlier = list(map(size, stores))
    turns(pair, 5)
    before = contents(pair.here)["agents"]
    turns(pair, 1)
    assert all(size(s) < then + 3 * BYTES for s, then in zip(stores, earlier, strict=True))
    assert [file.path for file in pair.copy.changed_files("s")] == ["agents"]
    pair.checkout.undo("s")
    assert contents(pair.here)["agents"] == before


def test_what_the_agents_git_has_borrowed_stays(pair):
    """Git stores no object that it finds in our store."""
    steps = {"stashed": ["stash", "-u"], "committed": None, "staged": ["add", "staged"]}
    for name, command in steps.items():
        write(pair.there, {name: f"{name}\n"})
        pair.pull()
        if command:
            git(pair.there, *command)
        else:
            git(pair.there, "switch", "-qc", "side")
            commit(pair.there, {name: f"{name}\n"})
            git(pair.there, "switch", "-q", "main")
    write(pair.there, {"staged": "changed since\n"})
    turns(pair, 8)
    git(pair.there, "fsck", "--full")
    for name in ("stash^3:stashed", "side:committed", ":staged"):
        assert git(pair.there, "show", name) == name.partition(":")[2]


def test_a_job_can_be_taken_after_its_start_was_pruned(pair):
    turns(pair, 1)
    pair.copy.fork(pair.root / "job")
    job = copy.Copy(pair.root / "job")
    write(job.folder, {"done": "x"})
    turns(pair, 6)
    assert pair.call("take", server=job, copy="job").changed == ["done"]


def test_a_workspaces_old_sessions_are_forgotten(pair):
    workspace = Workspace(pair.here, pair.root / "snapshots")
    for number in range(10):
        write(pair.here, {"file": os.urandom(BYTES)})
        workspace.mark(str(number))
    assert size(pair.root / "snapshots") < 5 * BYTES
    assert not workspace.has_mark("0") and workspace.diff("8", stat=True)
