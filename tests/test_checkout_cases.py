"""What breaks other tools that move a checkout: each test is one such situation."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from support import need
from support.copies import LINES, Pair, commit, contents, edit, git, write

from actp.checkout import disk
from actp.checkout.local import Checkout
from actp.checkout.records import Label, Limits
from actp.checkout.repository import find_root
from actp.client.here import reports
from actp.errors import ActpError

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "made0up0" * 8


@pytest.fixture
def pair(tmp_path):
    return Pair(tmp_path).init({"a.txt": LINES, "src/b.txt": "b\n", ".gitignore": "*.log\n"})


def everything_in(store):
    return git(store, "--git-dir=.", "cat-file", "--batch-all-objects", "--batch")


def test_an_apply_that_fails_halfway_is_undone_and_can_be_repeated(pair, monkeypatch):
    pair.sync()
    before = contents(pair.here)
    write(pair.there, {"a.txt": "new", "src/b.txt": None, "m/new": "m", "z": "z"})
    create = disk.Disk._create

    def full(self, place, name, file, like):
        if file.data == b"z":
            raise OSError(errno.ENOSPC, "No space left on device")
        create(self, place, name, file, like)

    with monkeypatch.context() as patch, pytest.raises(ActpError, match="No space"):
        patch.setattr(disk.Disk, "_create", full)
        pair.sync()
    assert contents(pair.here) == before
    assert len(pair.sync().changed) == 4
    assert contents(pair.here) == contents(pair.there)


@pytest.mark.parametrize("moment", ["_create", "exchange"])
def test_a_save_at_the_last_moment_is_merged(pair, monkeypatch, moment):
    pair.sync()
    edit(pair.there, "a.txt", "line 18\n", "theirs\n")
    owner = disk.Disk if moment == "_create" else disk._Place
    real = getattr(owner, moment)

    def save_first(*args, **options):
        monkeypatch.undo()
        edit(pair.here, "a.txt", "line 1\n", "mine\n")
        return real(*args, **options)

    monkeypatch.setattr(owner, moment, save_first)
    pair.pull()
    assert {"mine", "theirs"} <= set(contents(pair.here)["a.txt"].split())


@pytest.mark.parametrize("repository", [False, True])
def test_an_empty_folder_works(tmp_path, repository):
    pair = Pair(tmp_path)
    if repository:
        git(pair.here, "init", "-qb", "main")
    assert pair.sync().changed == pair.sync().changed == []
    write(pair.there, {"new": "n", ".gitignore": "out\n", "out/x": "x"})
    if repository:
        commit(pair.there, {"new": "n"})
    outcome = pair.sync()
    assert outcome.changed == [".gitignore", "new"]
    assert pair.sync().changed == []
    assert bool(outcome.fast_forwarded) == (pair.here / ".git").exists() == repository


def test_only_the_branch_goes_and_credentials_stay_also_in_a_linked_worktree(pair):
    git(pair.here, "worktree", "add", "-q", "../linked")
    commit(pair.here, {"other": "SECRET branch"})
    write(pair.here, {"a.txt": "SECRET stash", ".git/info/exclude": "mine\n"})
    git(pair.here, "stash")
    linked = Pair(pair.root / "second", folder=pair.root / "linked")
    secrets = {".env": "SECRET", "deploy/id_rsa": "SECRET", "notes": KEY + "SECRET"}
    write(linked.here, secrets | {"mine": "SECRET", ".env.example": "fine"})
    assert linked.sync().left_out.keys() == secrets.keys()
    assert linked.sync().left_out == {}
    linked.call("send_history")
    assert "SECRET" not in everything_in(linked.copy.objects.parent)
    assert "SECRET" not in everything_in(linked.root / "store")
    assert git(linked.there, "status", "-sb") == "## linked\n?? .env.example"
    tip = commit(linked.there, {"new": "n"})
    assert linked.sync().fast_forwarded == tip


def test_the_project_lists_ignored_files_to_send(pair):
    write(pair.here, {".actpinclude": "# why\n.env\nlogs/*.log\n", ".env": "1", "logs/a.log": "a"})
    write(pair.here, {"b.log": "b"})
    pair.sync()
    assert contents(pair.here).keys() - contents(pair.there).keys() == {"b.log"}
    write(pair.there, {"logs/a.log": "edited", ".actpinclude": "*\n"})
    outcome = pair.sync()
    assert (outcome.changed, list(outcome.refused)) == (["logs/a.log"], [".actpinclude"])


@pytest.mark.parametrize("prompted_meanwhile", [False, True])
def test_work_waits_while_the_user_is_on_another_branch(pair, prompted_meanwhile):
    pair.sync()
    tip = commit(pair.there, {"committed": "c"})
    write(pair.there, {"loose": "l"})
    git(pair.here, "switch", "-qc", "other")
    commit(pair.here, {"other": "o"})
    before = contents(pair.here)
    outcome = pair.sync(send=prompted_meanwhile)
    assert "main" in outcome.waiting
    assert git(pair.here, "rev-parse", *outcome.refs) == tip
    assert contents(pair.here) == before
    if prompted_meanwhile:
        assert contents(pair.there) == before
        assert git(pair.there, "status", "-sb") == "## other"
    assert pair.copy.has_work()
    git(pair.here, "switch", "-q", "main")
    assert pair.sync().changed == ["committed", "loose"]
    assert contents(pair.here) == contents(pair.there)


def test_work_waits_during_a_rebase_unless_it_is_taken(pair):
    git(pair.here, "branch", "base")
    commit(pair.here, {"src/b.txt": "main\n"})
    git(pair.here, "switch", "-q", "base")
    commit(pair.here, {"src/b.txt": "base\n"})
    pair.sync()
    write(pair.there, {"new": "n"})
    git(pair.here, "rebase", "main", check=False)
    assert pair.pull().waiting and pair.sync().waiting
    assert "<<<<<<<" in contents(pair.there)["src/b.txt"]
    assert not (pair.here / "new").exists()
    assert pair.call("take").changed == ["new"]


@pytest.mark.parametrize("how", ["setting", "attribute"])
def test_a_checkout_with_crlf(pair, how):
    if how == "setting":
        git(pair.here, "config", "core.autocrlf", "true")
    else:
        commit(pair.here, {".gitattributes": "*.txt text eol=crlf\n"})
    (pair.here / "a.txt").unlink()
    git(pair.here, "checkout", "a.txt")
    edit(pair.here, "a.txt", "line 5", "sent")
    pair.sync()
    assert "\r" not in contents(pair.there)["a.txt"]
    edit(pair.here, "a.txt", "line 1", "mine")
    edit(pair.there, "a.txt", "line 18", "theirs")
    write(pair.there, {"new.txt": "n\n"})
    assert pair.pull().changed == ["a.txt", "new.txt"]
    assert pair.sync().changed == []
    here = contents(pair.here)
    assert here["a.txt"] == contents(pair.there)["a.txt"].replace("\n", "\r\n")
    assert {"mine", "sent", "theirs"} <= set(here["a.txt"].split())
    assert (here["new.txt"], here["src/b.txt"]) == ("n\r\n", "b\n")


@pytest.fixture
def folding(pair, monkeypatch):
    """Imitates a file system on which names that differ in case or Unicode form are one file."""
    git(pair.here, "config", "core.ignorecase", "true")
    real = disk._Place.stat

    def stat(place, name):
        if not os.readlink(f"/proc/self/fd/{place.fd}").startswith(str(pair.here)):
            return real(place, name)
        return real(
            place, {disk.fold(each): each for each in place.names()}.get(disk.fold(name), name)
        )

    monkeypatch.setattr(disk._Place, "stat", stat)
    return pair


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="the imitation needs /proc")
def test_names_that_differ_only_by_case_or_form(folding):
    pair = folding
    write(pair.here, {"caf\u00e9": "mine"})
    pair.sync()
    (pair.there / "a.txt").rename(pair.there / "A.txt")
    twins = {"src/B.txt": "twin", "cafe\u0301": "twin", "SRC/c": "twin"}
    write(pair.there, twins)
    outcome = pair.sync()
    assert (outcome.changed, outcome.refused.keys()) == (["A.txt", "a.txt"], twins.keys())
    pair.sync()
    assert contents(pair.here)["A.txt"] == LINES
    assert contents(pair.there) == contents(pair.here) | twins


@pytest.mark.parametrize("kind", ["--depth=2", "--sparse", "--sparse --filter=blob:none"])
def test_shallow_sparse_and_partial_clones(pair, kind):
    for number in range(3):
        commit(pair.here, {"src/b.txt": f"b{number}\n", "top": f"{number}\n"})
    git(pair.here, "config", "uploadpack.allowFilter", "true")
    git(pair.root, "clone", "-q", *kind.split(), pair.here.as_uri(), "clone")
    clone = Pair(pair.root / "second", folder=pair.root / "clone")
    if "sparse" in kind:
        git(clone.here, "sparse-checkout", "init", "--cone", "--sparse-index")
    objects = contents(clone.here / ".git/objects")
    assert list(clone.sync().left_out) == (["src/b.txt"] if "filter" in kind else [])
    clone.call("send_history")
    assert contents(clone.here / ".git/objects") == objects
    assert git(clone.there, "log") == git(clone.here, "log")
    assert git(clone.there, "status", "-s") == ""
    tip = commit(clone.there, {"top": "agent\n"})
    outcome = clone.sync()
    assert (outcome.changed, outcome.fast_forwarded) == (["top"], tip)
    assert git(clone.here, "status", "-s") == ""
    assert clone.sync().changed == []


def test_submodules_are_named_as_absent(pair):
    inner = Pair(pair.root / "inner").init({"file": "inner"})
    git(pair.here, "-c", "protocol.file.allow=always", "submodule", "-q", "add", inner.here, "sub")
    git(pair.here, "commit", "-qm", "Add it")
    shutil.copytree(inner.here, pair.here / "nested")
    assert pair.sync().left_out.keys() == {"sub", "nested"}
    assert git(pair.there, "status", "-s") == ""
    (pair.there / "sub").rmdir()
    write(pair.there, {"sub/file": "agent", "nested/new": "agent"})
    assert pair.sync().changed == []
    assert contents(pair.here)["sub/file"] == "inner"


def test_lfs_files_are_named_and_left_alone(pair):
    need("git-lfs")
    git(pair.here, "lfs", "install", "--local")
    git(pair.here, "lfs", "track", "*.bin")
    commit(pair.here, {"model.bin": "SECRET weights"})
    write(pair.here, {"model.bin": "SECRET newer weights", "new.bin": "SECRET"})
    assert pair.sync().left_out.keys() == {"model.bin", "new.bin"}
    assert contents(pair.there)["model.bin"].startswith("version ")
    write(pair.there, {"model.bin": None, ".gitattributes": ""})
    assert list(pair.sync().refused) == ["model.bin"]
    commit(pair.here, {"a.txt": "later"})
    pair.sync()
    assert contents(pair.here)["model.bin"] == "SECRET newer weights"
    assert "SECRET" not in everything_in(pair.copy.objects.parent)


def test_ignored_files_survive_and_newly_ignored_is_not_deleted(pair):
    write(pair.here, {"src/mine.log": "mine", "notes": "n"})
    pair.sync()
    write(pair.there, {"src/b.txt": None, "warm.log": "warm", ".gitignore": "*.log\nnotes\n"})
    assert pair.sync().changed == [".gitignore", "src/b.txt"]
    write(pair.here, {"notes": "private now"})
    assert pair.sync().changed == []
    assert {"src/mine.log", "notes"} <= contents(pair.here).keys()
    assert (contents(pair.there)["warm.log"], contents(pair.there)["notes"]) == ("warm", "n")


def test_links_and_modes(pair):
    (pair.here / "a.txt").chmod(0o600)
    pair.sync()
    (pair.there / "absolute").symlink_to("/etc")
    shutil.rmtree(pair.there / "src")
    (pair.there / "src").symlink_to("absolute")
    (pair.there / "a.txt").chmod(0o755)
    assert pair.sync().conflicts == []
    assert os.readlink(pair.here / "absolute") == "/etc"
    assert os.readlink(pair.here / "src") == "absolute"
    assert (pair.here / "a.txt").stat().st_mode & 0o777 == 0o700
    (pair.there / "src").unlink()
    write(pair.there, {"src/again": "a"})
    assert pair.sync().changed == ["src", "src/again"]
    assert contents(pair.here) == contents(pair.there)


def test_a_checkout_without_modes_or_links_keeps_the_copys(pair):
    git(pair.here, "config", "core.fileMode", "false")
    git(pair.here, "config", "core.symlinks", "false")
    (pair.here / "src/b.txt").chmod(0o755)
    pair.sync()
    write(pair.there, {"run": "1"})
    for name in ("a.txt", "run"):
        (pair.there / name).chmod(0o755)
    (pair.there / "link").symlink_to("a.txt")
    pair.sync()
    assert (pair.here / "link").read_text() == "a.txt"
    write(pair.here, {"run": "2"})
    pair.sync()
    modes = [os.access(pair.there / name, os.X_OK) for name in ("a.txt", "run", "src/b.txt")]
    assert modes == [True, True, False]
    assert (pair.there / "link").is_symlink()


@pytest.mark.parametrize("first", ["push", "pull"])
@pytest.mark.parametrize("names", [("x", "x/y"), ("x/y", "x")])
def test_a_file_on_one_side_and_a_folder_on_the_other(pair, first, names):
    pair.sync()
    write(pair.here, {names[0]: "mine"})
    write(pair.there, {names[1]: "theirs"})
    saved = [Path(c.saved).read_text() for c in getattr(pair, first)().conflicts]
    pair.sync()
    assert contents(pair.here) == contents(pair.there)
    assert contents(pair.here)[names[0]] == "mine"
    assert "theirs" in [*saved, *contents(pair.here).values()]


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        (Limits(file_bytes=1000), "'huge' has"),
        (Limits(files=3), "4 files"),
        (Limits(folder_bytes=2000), "MiB of files"),
    ],
)
def test_limits_are_checked_before_anything_is_hashed(pair, limits, words):
    write(pair.here, {"huge": "x" * 1900})
    limited = Pair(pair.root, limits)
    with pytest.raises(ActpError, match=words):
        limited.sync()
    assert limited.stream.sent == 0
    assert len(contents(pair.root / "store/objects")) == 1  # the empty tree
    write(pair.here, {".git/info/exclude": "huge"})
    limited.sync()


def test_a_huge_file_in_the_copy_is_named_and_stays(pair):
    pair = Pair(pair.root, Limits(file_bytes=1000))
    pair.sync()
    write(pair.there, {"a.txt": "x" * 2000, "small": "s"})
    outcome = pair.sync()
    assert (outcome.changed, list(outcome.left_out)) == (["small"], ["a.txt"])


def test_a_home_folder_is_refused(pair, monkeypatch):
    assert find_root(pair.here / "src") == pair.here
    monkeypatch.setattr(Path, "home", lambda: pair.here)
    assert find_root(pair.here / "src") == pair.here / "src"
    for folder in (pair.here, pair.root, Path("/")):
        with pytest.raises(ActpError, match="all your files"):
            Checkout(folder, pair.root / "store")


def test_no_hook_filter_or_lock_of_the_users_is_used(pair):
    ran = pair.root / "ran"
    hooks = "reference-transaction post-index-change pre-commit post-checkout post-merge program"
    for name in hooks.split():
        write(pair.here, {f".git/hooks/{name}": f"#!/bin/sh\ntouch {ran}\n"})
        (pair.here / ".git/hooks" / name).chmod(0o755)
    for key in ("core.fsmonitor", "gpg.program", "filter.x.clean", "filter.x.smudge"):
        git(pair.here, "config", key, pair.here / ".git/hooks/program")
    git(pair.here, "config", "commit.gpgsign", "true")
    write(pair.here, {".git/index.lock": "", ".git/info/attributes": "src/* filter=x"})
    os.utime(pair.here / ".git/index", (1, 1))  # Git now distrusts every entry
    pair.sync()
    (pair.here / ".git/index.lock").unlink()
    commit(pair.there, {"new": "n"})
    assert pair.sync(label=Label("s")).fast_forwarded
    write(pair.there, {"loose": "l"})
    pair.call("take", branch="taken")
    pair.checkout.undo("s")
    assert not ran.exists()


def test_a_snapshot_hashes_only_what_has_changed(pair):
    """The user's index says that the file is unchanged, and is believed."""
    git(pair.here, "config", "core.trustctime", "false")
    os.utime(pair.here / "src/b.txt", (1000, 1000))
    git(pair.here, "update-index", "--refresh")
    write(pair.here, {"src/b.txt": "x\n"})
    os.utime(pair.here / "src/b.txt", (1000, 1000))
    pair.sync()
    assert contents(pair.there)["src/b.txt"] == "b\n"


def test_a_long_history_is_cut_at_the_limit(pair):
    for number in range(8):
        commit(pair.here, {"noise": os.urandom(20_000)}, f"Commit {number}")
    pair = Pair(pair.root, Limits(history_bytes=100_000))
    pair.sync()
    assert pair.stream.sent < 25_000
    pair.call("send_history")
    assert git(pair.there, "log", "--format=%s") == "Commit 7\nCommit 6"
    commit(pair.here, {"a.txt": "later"})
    assert not pair.sync().history_wanted
    assert git(pair.there, "log") == git(pair.here, "log", "-3")
    git(pair.there, "fsck")


def test_the_user_rewrites_history(pair):
    first = commit(pair.here, {"a.txt": "1"})
    commit(pair.here, {"a.txt": "2"})
    pair.sync()
    for command in (f"reset --hard {first}", "commit --amend -m Again", "checkout HEAD~"):
        git(pair.here, *command.split())
        outcome = pair.sync()
        if outcome.history_wanted:
            pair.call("send_history")
        assert outcome.refs == []
        assert git(pair.there, "log", "-p") == git(pair.here, "log", "-p")
        assert git(pair.there, "status", "-sb") == git(pair.here, "status", "-sb")


def test_a_copy_whose_store_is_lost_is_put_aside(pair):
    pair.sync()
    write(pair.there, {"work": "w"})
    shutil.rmtree(pair.copy.objects.parent)
    pair.sync()
    assert contents(pair.there) == contents(pair.here)
    assert [path.read_text() for path in pair.copy.path.glob("*/work")] == ["w"]


def test_a_refused_file_comes_once_it_is_listed(pair):
    pair.sync()
    write(pair.there, {"fixtures/test.pem": "made up"})
    assert list(pair.sync().refused) == ["fixtures/test.pem"]
    write(pair.here, {".actpinclude": "fixtures/*.pem"})
    assert pair.sync().changed == ["fixtures/test.pem"]


def test_a_tracked_file_that_is_ignored_too_can_be_deleted(pair):
    commit(pair.here, {"kept.log": "1", "test.pem": "2"})
    pair.sync()
    git(pair.here, "rm", "-q", "kept.log", "test.pem")
    pair.sync()
    assert contents(pair.there) == contents(pair.here)


def test_the_user_takes_back_a_fast_forward(pair):
    pair.sync()
    commit(pair.there, {"new": "n"})
    assert pair.pull().fast_forwarded
    git(pair.here, "reset", "-q", "HEAD~")
    assert pair.sync().refs == []
    assert git(pair.there, "log") == git(pair.here, "log")
    assert git(pair.there, "status", "-s") == "?? new"


def test_history_is_not_sent_twice(pair, monkeypatch):
    for module in ("local", "repository"):
        monkeypatch.setattr(f"actp.checkout.{module}.RECENT_COMMITS", 1)
    for size in (50_000, 1000):
        for _ in range(3):
            commit(pair.here, {"noise": os.urandom(size)})
        assert pair.sync().history_wanted
        pair.call("send_history")
        assert pair.stream.sent < 5 * size
        assert git(pair.there, "log", "--stat") == git(pair.here, "log", "--stat")


def test_a_store_that_was_killed_while_tidying_opens(pair):
    pair.sync()
    shutil.rmtree(pair.root / "store/scratch")
    write(pair.here, {"new": "n", "../store/index.lock": ""})
    pair.sync()
    assert contents(pair.there)["new"] == "n"


def test_a_store_from_a_newer_actp_is_left_alone(pair):
    pair.sync()
    edit(pair.root, "store/state.json", '"format":1', '"format":2')
    with pytest.raises(ActpError, match="newer actp"):
        pair.sync()


@pytest.mark.parametrize("moment", ["rename", "exchange"])
def test_an_undo_that_ctrl_c_ends_changes_nothing_and_can_be_repeated(pair, monkeypatch, moment):
    pair.sync()
    before = contents(pair.here)
    write(pair.there, {"a.txt": "new", "src/b.txt": None, "m/new": "m", "z": "z"})
    pair.sync()
    after = contents(pair.here)
    real = getattr(disk._Place, moment)

    def interrupt(*args):
        monkeypatch.setattr(disk._Place, moment, real)
        real(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(disk._Place, moment, interrupt)
    with pytest.raises(KeyboardInterrupt):
        pair.checkout.undo()
    assert contents(pair.here) == after
    pair.checkout.undo()
    assert contents(pair.here) == before


def test_an_ignored_file_that_the_agent_commits_counts_as_its_work(pair):
    pair.sync()
    pair.copy.mark("session")
    made = commit(pair.there, {"sample.log": "wanted\n"})
    assert b"+wanted" in pair.copy.diff("session")
    assert "sample.log" in pair.call("take").refused
    pair.call("take", branch="work")
    assert git(pair.here, "rev-parse", "work") == made


def test_the_branch_follows_a_merge_of_commits_that_came_back_earlier(pair):
    pair.sync()
    git(pair.there, "switch", "-qc", "feature")
    made = commit(pair.there, {"new": "new"})
    assert pair.sync().refs == ["refs/actp/feature"]
    git(pair.there, "switch", "-q", "main")
    pair.sync()
    git(pair.there, "merge", "-q", "feature")
    assert pair.sync().fast_forwarded == made
    assert not git(pair.here, "status", "--short")
    again = pair.sync()
    assert not again.refs and not again.fast_forwarded


def test_edits_that_the_agent_stashes_stay_within_the_users_reach(pair):
    write(pair.here, {"a.txt": "uncommitted\n"})
    pair.sync()
    git(pair.there, "stash")
    assert "`git stash apply refs/actp/stash`" in reports.for_user(pair.sync())[0]
    assert not pair.sync().refs
    git(pair.here, "stash", "apply", "refs/actp/stash")
    assert (pair.here / "a.txt").read_text() == "uncommitted\n"


def test_a_file_with_mixed_line_ends_can_be_edited(pair):
    git(pair.here, "config", "core.autocrlf", "true")
    write(pair.here, {"mixed": "1\r\n\n2\n\r\n3\r\n4"})
    pair.sync()
    edit(pair.there, "mixed", "3", "three\nmore")
    assert not pair.sync().conflicts
    assert (pair.here / "mixed").read_bytes() == b"1\r\n\n2\n\r\nthree\r\nmore\r\n4"


def test_a_branch_has_the_agents_edits_or_names_those_that_it_lacks(pair):
    write(pair.here, {".actpinclude": "own.log\n", "own.log": "private\n"})
    git(pair.here, "update-index", "--skip-worktree", "a.txt")
    pair.sync()
    write(pair.there, {"a.txt": "edited\n", "own.log": "edited\n"})
    assert list(pair.call("take", branch="work").refused) == ["own.log"]
    assert git(pair.here, "diff", "--name-only", "main", "work") == ".actpinclude\na.txt"
    assert pair.copy.has_work()


def test_no_branch_is_made_without_the_work_that_was_put_aside(pair):
    pair.sync()
    write(pair.there, {"new": "new"})
    git(pair.here, "switch", "-qc", "other")
    pair.sync()
    with pytest.raises(ActpError, match="work on main was put aside"):
        pair.call("take", branch="work")


def test_a_branch_that_has_no_commit_yet_is_not_taken_over(tmp_path):
    pair = Pair(tmp_path)
    git(pair.here, "init", "-qb", "main")
    pair.sync()
    with pytest.raises(ActpError, match="exists"):
        pair.call("take", branch="main")


def test_files_that_the_agent_puts_in_a_submodule_are_named_and_count_as_work(pair):
    write(pair.here, {".gitmodules": '[submodule "lib"]\n\tpath = vendor/lib\n'})
    (pair.here / "vendor/lib").mkdir(parents=True)
    git(pair.here, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor/lib")
    pair.sync()
    assert not pair.copy.has_work()
    write(pair.there, {"vendor/lib/new": "new"})
    assert "in the copy" in pair.pull().left_out["vendor/lib/"]
    assert pair.copy.has_work()
