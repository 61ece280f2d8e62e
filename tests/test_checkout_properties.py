"""Random edits on both sides, while streams are cut and either side is killed: none is lost.

Every edit writes a word of its own. A word may go only when a side that has it in its own folder
replaces or deletes it. All others must end in both folders, or in a conflict that was kept.
"""

import json
import os
import random
import re
import signal
import socket
import sys
import traceback
from contextlib import suppress

import pytest
from support.copies import Pair, SocketStream, contents, git, write

from actp.checkout import apply, copy, marks, pruning, receiving, snapshot
from actp.errors import StreamReset

NAMES = ["a", "b", "c", "dir", "dir/d", "dir/e", "deep/er/f"]
BLANK = "".join(f"line {number}\n" for number in range(16))
WORD = re.compile(r"(?:user|agent)-\d+")
# What the engine does to the world: a process may die before any of them.
EFFECTS = {"open", "os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "subprocess.Popen"}

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="it kills forked processes")


class Editor:
    def __init__(self, name, folder, log):
        self.name = name
        self.folder = folder
        self.log = log

    def edit(self, rng):
        path = self.folder / rng.choice(NAMES)
        word = f"{self.name}-{rng.randrange(10**9)}"
        with suppress(IsADirectoryError, NotADirectoryError, FileExistsError):
            old = path.read_text() if path.exists() else None
            choice = rng.random()
            if old is None or choice < 0.75:
                lines = (old or BLANK).splitlines(keepends=True)
                index = rng.randrange(len(lines))
                gone = lines[index]
                lines[index] = f"{word}\n"
                write(self.folder, {path: "".join(lines)})
                self.record(word, gone)
            elif choice < 0.85:
                path.unlink()
                self.record(None, old)
            elif choice < 0.9:
                path.chmod(path.stat().st_mode ^ 0o111)
            elif not (target := self.folder / rng.choice("abc")).exists():
                path.rename(target)
                with self.log.with_name(f"moved by {self.name}").open("a") as file:
                    file.write(old)

    def record(self, word, gone):
        with self.log.open("a") as file:
            file.write(json.dumps([word, WORD.findall(gone)]) + "\n")


def in_child(work, editor, rng, dies):
    """Runs `work` in a process that edits its own folder at one of its effects, and may be
    killed at another."""
    edit_at = rng.randrange(150)
    kill_at = rng.randrange(rng.choice([30, 100, 200])) if dies else -1
    own_rng = random.Random(rng.random())
    if pid := os.fork():
        return pid
    count = -1

    def watch(event, args):
        nonlocal count
        if event in EFFECTS and count is not None:
            count += 1
            if count == kill_at:
                os.killpg(0, signal.SIGKILL)
            if count == edit_at and editor.folder.exists():
                resume_at, count = count, None
                editor.edit(own_rng)
                count = resume_at

    try:
        os.setpgid(0, 0)
        sys.addaudithook(watch)
        with suppress(StreamReset, ConnectionError):
            work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def faulty_sync(pair, user, agent, rng):
    near, far = socket.socketpair()
    fault = rng.choice(["none", "cut", "client", "client", "server", "server"])
    budget = rng.randrange(2500) if fault == "cut" else None
    way = rng.choice([{}, {"receive": False}, {"send": not pair.copy.exists()}])

    def serve():
        near.close()
        pair.copy.serve(SocketStream(far))

    def sync():
        far.close()
        pair.checkout.sync(SocketStream(near, budget), **way)

    with near, far:
        children = [
            in_child(serve, agent, rng, fault == "server"),
            in_child(sync, user, rng, fault == "client"),
        ]
    for child in children:
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)


@pytest.fixture(autouse=True)
def half_are_large(monkeypatch, seed):
    if seed % 4 in (1, 2):
        monkeypatch.setattr(snapshot, "LARGE_INDEX_BYTES", 0)
        monkeypatch.setattr(snapshot, "LAGGING_FILES", 4)


@pytest.fixture(autouse=True)
def some_prune_at_every_chance(monkeypatch, seed):
    if seed % 3 == 1:
        monkeypatch.setattr(pruning, "is_due", lambda store: True)
        monkeypatch.setattr(apply, "UNDO_TURNS", 1)
        monkeypatch.setattr(marks, "KEPT_PUSHES", 0)
        monkeypatch.setattr(copy, "RECENT_OBJECTS", 30)
        monkeypatch.setattr(receiving, "KNOWN_TREES", 3)


def check(root, seed, rounds):
    rng = random.Random(seed)
    pair = Pair(root)
    write(pair.here, dict.fromkeys("ab", BLANK))
    if seed % 2:
        pair.init({"c": BLANK})
    log = root / "log"
    log.touch()
    (root / "moved by agent").touch()
    user = Editor("user", pair.here, log)
    agent = Editor("agent", pair.there, log)
    while not pair.copy.exists():
        faulty_sync(pair, user, Editor("agent", root / "not started", log), rng)
    for _ in range(rounds):
        for _ in range(rng.randrange(5)):
            rng.choice([user, agent]).edit(rng)
        if seed % 2 and rng.random() < 0.2:
            side = rng.choice([pair.here, pair.there])
            git(side, "add", "-A", "--", ":!*.actp-tmp-*")
            git(side, "commit", "-qm", "Work", check=False)
        if seed % 4 == 3 and rng.random() < 0.2:
            git(pair.here, "checkout", "-qB", rng.choice(["main", "other", "third"]))
        faulty_sync(pair, user, agent, rng)
    if seed % 4 == 3:  # work may wait for other branches
        pair.call("take")
    pair.sync()
    pair.sync()
    assert contents(pair.here) == contents(pair.there)
    if seed % 2:
        git(pair.there, "fsck", "--connectivity-only")
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    wanted = {word for word, _ in entries if word} - {w for _, gone in entries for w in gone}
    found = set(WORD.findall("".join(contents(pair.here).values())))
    kept = set(WORD.findall("".join(contents(root / "store/conflicts").values())))
    assert wanted <= found | kept
    # The user's side wins conflicts. A file that the agent has renamed is the agent's side.
    moved = WORD.findall((root / "moved by agent").read_text())
    assert {word for word in wanted if word.startswith("user") and word not in moved} <= found


@pytest.mark.parametrize("seed", range(2))
def test_no_edit_is_lost(tmp_path, seed):
    check(tmp_path, seed, rounds=15)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(2, 40))
def test_no_edit_is_lost_in_longer_runs(tmp_path, seed):
    check(tmp_path, seed, rounds=30)
