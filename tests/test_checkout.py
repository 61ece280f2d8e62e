"""A folder and its copy, in everyday use."""

import os
import random

import pytest
from support.copies import LINES, Pair, commit, contents, edit, git, write

from actp.checkout import apply
from actp.checkout.copy import Copy
from actp.checkout.git import Git
from actp.checkout.records import Label, Limits
from actp.checkout.workspace import Workspace
from actp.errors import ActpError, StreamReset


@pytest.fixture
def pair(tmp_path):
    pair = Pair(tmp_path).init({"a.txt": LINES, "src/b.txt": "b\n", ".gitignore": "*.log\n"})
    pair.push()
    return pair


def test_the_copy_shows_what_the_laptop_shows(tmp_path):
    pair = Pair(tmp_path).init({"a": "1\n", "gone": "1\n", ".gitignore": "*.log\n"})
    commit(pair.here, {"a": "2\n", "tracked.log": "kept\n"})
    write(pair.here, {"a": "3\n", "staged": "s\n"})
    git(pair.here, "add", ".")
    write(pair.here, {"a": "4\n", "new/é x\n": "n\n", "gone": None, "own.log": "private"})
    (pair.here / "link").symlink_to("/etc/hostname")
    (pair.here / "staged").chmod(0o755)
    before = contents(pair.here / ".git")
    assert pair.sync().history_wanted
    assert git(pair.there, "rev-list", "--count", "HEAD") == "1"
    pair.call("send_history")
    assert not pair.sync().history_wanted
    for command in ("status -sb", "diff", "diff --cached", "log -p"):
        assert git(pair.there, *command.split()) == git(pair.here, *command.split())
    assert contents(pair.there) | {"own.log": "private"} == contents(pair.here)
    assert "own.log" not in contents(pair.there)
    assert contents(pair.here / ".git") == before


def test_edits_on_both_sides_are_merged_by_line(pair):
    edit(pair.here, "a.txt", "line 1\n", "mine\n")
    edit(pair.there, "a.txt", "line 18\n", "theirs\n")
    write(pair.there, {"src/b.txt": None, "c/d": "d"})
    (pair.there / "c/d").chmod(0o755)
    assert pair.pull().changed == ["a.txt", "c/d", "src/b.txt"]
    assert os.access(pair.here / "c/d", os.X_OK)
    assert not (pair.here / "src").exists()
    assert pair.sync().changed == []
    merged = LINES.replace("line 1\n", "mine\n").replace("line 18\n", "theirs\n")
    assert contents(pair.here)["a.txt"] == merged
    assert contents(pair.here) == contents(pair.there)


@pytest.mark.parametrize("first", ["push", "pull", "sync"])
def test_a_conflict_keeps_the_users_file_and_the_agents_side(pair, first):
    write(pair.here, {"src/b.txt": "mine\n"})
    write(pair.there, {"src/b.txt": "theirs\n"})
    (conflict,) = getattr(pair, first)().conflicts
    assert (pair.root / conflict.saved).read_text() == "theirs\n"
    assert git(pair.there, "show", conflict.agent.oid) == "theirs"
    assert pair.sync().conflicts == []
    assert contents(pair.here)["src/b.txt"] == contents(pair.there)["src/b.txt"] == "mine\n"


def test_one_edit_takes_one_round_trip_and_few_bytes(pair):
    text = random.Random(1).randbytes(300_000).hex()
    write(pair.here, {"big": text})
    pair.sync()
    for side in (pair.here, pair.there):
        text += "more"
        write(side, {"big": text})
        pair.sync()
        assert pair.stream.round_trips == 1
        assert pair.stream.sent + pair.stream.received < 3000
    assert contents(pair.here)["big"] == text


def test_a_later_edit_starts_five_git_processes(pair, monkeypatch):
    for text in ("one", "two"):
        write(pair.here, {"src/b.txt": text})
        pair.push()
    started = []
    start = Git.start

    def note(self, *args, **options):
        started.append(args)
        return start(self, *args, **options)

    monkeypatch.setattr(Git, "start", note)
    write(pair.here, {"src/b.txt": "three"})
    pair.push()
    assert contents(pair.there)["src/b.txt"] == "three"
    assert len(started) <= 5, started


@pytest.mark.parametrize(
    "steps",
    [
        ["checkout -qb topic/v1.2"],
        ["checkout -qb thème"],
        ["pack-refs --all"],
        ["checkout -q --detach"],
        ["symbolic-ref refs/heads/alias refs/heads/main", "symbolic-ref HEAD refs/heads/alias"],
    ],
)
def test_the_copy_has_the_head_that_git_shows_here(pair, steps):
    commit(pair.here, {"a.txt": "new"})
    for step in steps:
        git(pair.here, *step.split())
    pair.push()
    question = ("rev-parse", "HEAD", "--symbolic-full-name", "HEAD")
    assert git(pair.there, *question) == git(pair.here, *question)


def test_a_first_copy_resumes(tmp_path):
    pair = Pair(tmp_path)
    write(pair.here, {"big": random.Random(1).randbytes(1_000_000)})
    with pytest.raises(StreamReset):
        pair.sync(budget=700_000)
    write(pair.here, {"later": "x"})
    seen = []
    pair.sync(progress=lambda done, size: seen.append(done / size))
    assert pair.stream.sent < 320_000
    assert seen[0] > 0.7 and seen[-1] == 1
    assert contents(pair.there) == contents(pair.here)


@pytest.mark.parametrize("folds_names", [False, True], ids=["Linux", "as on macOS"])
def test_commits_come_back_as_commits(pair, folds_names):
    pair.copy._disk.folds_names = folds_names
    write(pair.here, {"staged": "s"})
    git(pair.here, "add", "staged")
    for text in ("one\n", "two\n"):
        tip = commit(pair.there, {"src/b.txt": text})
        assert pair.pull().fast_forwarded == tip == git(pair.here, "rev-parse", "main")
    assert git(pair.here, "status", "-s") == "A  staged"
    assert git(pair.here, "for-each-ref", "refs/actp") == ""
    pair.sync()
    assert git(pair.there, "status", "-s") == "A  staged"
    assert not pair.copy.has_work()


@pytest.mark.parametrize("first", ["push", "pull"])
def test_commits_wait_on_a_ref_if_the_user_has_committed_too(pair, first):
    theirs = commit(pair.there, {"theirs": "t"})
    git(pair.there, "gc", "-q")
    mine = commit(pair.here, {"mine": "m"})
    assert getattr(pair, first)().refs == ["refs/actp/main"]
    pair.sync()
    assert git(pair.here, "rev-parse", "main", "refs/actp/main").split() == [mine, theirs]
    assert git(pair.there, "log") == git(pair.here, "log")
    assert git(pair.there, "status", "-s") == git(pair.here, "status", "-s") == "?? theirs"


def test_undo_spares_the_users_work_and_can_be_undone(pair):
    write(pair.there, {"earlier": "e"})
    pair.pull(label=Label("s", "1"))
    edit(pair.there, "a.txt", "line 1\n", "first\n")
    pair.pull(label=Label("s", "2"))
    edit(pair.here, "a.txt", "line 9\n", "mine\n")
    git(pair.here, "add", "a.txt")
    edit(pair.there, "a.txt", "line 18\n", "second\n")
    write(pair.there, {"new": "n", ".gitignore": ""})
    write(pair.here, {"own.log": "private"})
    pair.sync(label=Label("s", "2"))
    done = contents(pair.here)
    index = (pair.here / ".git/index").read_bytes()
    assert b"+first" in pair.checkout.diff("s") and b"+mine" not in pair.checkout.diff("s")
    assert pair.checkout.undo("s").changed == [".gitignore", "a.txt", "new"]
    assert contents(pair.here)["a.txt"] == LINES.replace("line 9\n", "mine\n")
    assert {"earlier", "own.log"} <= contents(pair.here).keys()
    pair.sync()
    assert "new" not in contents(pair.there)
    pair.checkout.undo("s")
    assert contents(pair.here) == done
    assert (pair.here / ".git/index").read_bytes() == index


def test_a_diff_shows_only_the_sessions_work(pair):
    pair.copy.mark("s")
    assert pair.copy.has_mark("s") and not pair.copy.has_mark("t")
    commit(pair.there, {"committed": "c\n"})
    edit(pair.there, "a.txt", "line 18\n", "theirs\n")
    write(pair.there, {"new": "n\n"})
    commit(pair.here, {"a.txt": LINES.replace("line 1\n", "mine\n"), "upstream": "u\n"})
    pair.sync()
    added = [line for line in pair.copy.diff("s").decode().splitlines() if line[0] == "+"]
    assert [line for line in added if line[1] != "+"] == ["+theirs", "+c", "+n"]
    counts = [(file.path, file.added, file.removed) for file in pair.copy.changed_files("s")]
    assert counts == [("a.txt", 1, 1), ("committed", 1, 0), ("new", 1, 0)]
    assert pair.copy.diff("s", path="new").count(b"diff --git") == 1


def test_a_diff_keeps_work_that_the_user_has_edited_redone_or_left_waiting(pair):
    pair.copy.mark("s")
    write(pair.there, {"new": "one\ntwo\n"})
    edit(pair.there, "a.txt", "line 18\n", "theirs\n")
    pair.sync()

    def changed():
        pair.push()
        return [file.path for file in pair.copy.changed_files("s")]

    pair.checkout.undo()
    assert changed() == []
    pair.checkout.undo()
    assert changed() == ["a.txt", "new"]
    edit(pair.here, "new", "two", "mine")
    assert changed() == ["a.txt", "new"]
    write(pair.there, {"waits": "w\n"})
    git(pair.here, "switch", "-qc", "other")
    assert changed() == ["a.txt", "new", "waits"]


def test_undo_takes_back_the_whole_of_a_long_turn(pair, monkeypatch):
    monkeypatch.setattr(apply, "UNDO_TURNS", 2)
    before = contents(pair.here)
    for number in range(3):
        write(pair.there, {f"step{number}": "x"})
        pair.pull(label=Label("s", "long"))
    pair.checkout.undo("s")
    assert contents(pair.here) == before


def test_a_fast_forward_leaves_what_the_agent_has_staged_since(pair):
    commit(pair.there, {"first": "1\n"})
    assert pair.pull().fast_forwarded
    write(pair.there, {"second": "2\n"})
    git(pair.there, "add", "second")
    pair.push()  # as before an answer that allows `git commit`
    assert git(pair.there, "diff", "--cached", "--name-only") == "second"


def test_the_agent_commits_under_the_users_name(pair):
    name = 'Ann "A\\" O#; [core]'
    git(pair.here, "config", "user.name", name)
    git(pair.here, "config", "user.email", "ann@example.org")
    pair.push()
    pair.copy.fork(pair.root / "job")
    for folder in (pair.there, pair.root / "job/work"):
        assert git(folder, "config", "user.name") == name


def test_jobs_have_copies_of_their_own(pair):
    write(pair.here, {"draft": "d"})
    pair.push()
    jobs = {name: Copy(pair.root / name) for name in ("one", "two")}
    for name, job in jobs.items():
        pair.copy.fork(job.path)
        assert git(job.folder, "status", "-s") == "?? draft"
        commit(job.folder, {name: name}, name)
        write(job.folder, {f"{name}-loose": name})
    pair.copy.remove()
    with pytest.raises(ActpError, match="never brought back"):
        jobs["one"].remove()
    assert b"2 files changed" in jobs["one"].diff(stat=True)
    outcome = pair.call("take", server=jobs["one"], copy="one")
    assert outcome.changed == ["one", "one-loose"]
    assert pair.stream.received < 2000
    pair.call("take", server=jobs["two"], copy="two", branch="better")
    assert git(pair.here, "log", "--format=%s", "main..better") == "Uncommitted work\ntwo"
    assert git(pair.here, "status", "-s") == "?? draft\n?? one\n?? one-loose"
    assert not jobs["one"].has_work() and not jobs["two"].has_work()


def test_a_job_in_a_workspace(pair):
    git(pair.root, "clone", "-q", pair.here, "workspace")
    workspace = Workspace(pair.root / "workspace", pair.root / "workspace-store")
    assert workspace.tree() == git(pair.here, "rev-parse", "HEAD^{tree}")
    write(pair.root / "workspace", {".actpinclude": "a.log", "a.log": "listed", "b.log": "b"})
    job = Copy(pair.root / "job")
    workspace.fork(job.path, build=False)
    write(pair.root / "workspace", {"too-late": "x"})
    assert not job.has_work() and not job.exists()
    job.build()
    assert git(job.folder, "status", "-s", "--ignored") == "?? .actpinclude\n!! a.log"
    assert git(job.folder, "log") == git(pair.here, "log")
    edit(job.folder, "a.txt", "line 3\n", "job\n")
    assert pair.call("take", server=job, copy="job").changed == ["a.txt"]


def test_a_lost_copy_or_store_is_made_again(pair):
    pair.copy.remove()
    pair.sync()
    write(pair.there, {"new": "n"})
    (pair.root / "store").rename(pair.root / "lost")
    assert Pair(pair.root).sync().changed == ["new"]


def test_a_copy_keeps_to_its_disk_space(tmp_path):
    pair = Pair(tmp_path, Limits(copy_bytes=500_000))
    write(pair.here, {"big": random.Random(1).randbytes(600_000)})
    with pytest.raises(ActpError, match="no room"):
        pair.sync()
    assert pair.stream.sent < 1000
    write(pair.here, {"big": "small"})
    pair.sync()
    write(pair.here, {"big": bytes(600_000)})
    with pytest.raises(ActpError, match="no room"):
        pair.sync()
