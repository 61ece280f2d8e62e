"""A mock server that lies to the client, and an agent that lays traps in its copy."""

import json
import os
import shutil
import struct
import zlib
from hashlib import sha1

import pytest
from support.copies import Pair, commit, contents, git, write

from actp.checkout import snapshot, transfer
from actp.checkout.records import Conflict, Entry, Head, Limits, Reply
from actp.checkout.store import object_id
from actp.errors import ActpError

KINDS = {"commit": 1, "tree": 2, "blob": 3, "delta": 7}
OTHER_BRANCH = b"SECRET on another branch"


class Liar:
    """Answers with a change from one tree that it has made up to another."""

    def __init__(self, pair):
        self.pair = pair
        self.objects = []
        self.copy = json.loads((pair.copy.objects.parent / "state.json").read_text())["name"]

    def add(self, data, kind="blob"):
        self.objects.append((kind, b"", data))
        return object_id(data, kind)

    def tree(self, *entries):
        rows = (f"{mode} {name}\0".encode() + bytes.fromhex(oid) for mode, name, oid in entries)
        return self.add(b"".join(rows), "tree")

    def file(self, path, oid=None):
        """A tree with only this file."""
        *folders, name = path.split("/")
        tree = self.tree(("100644", name, oid or self.add(b"planted")))
        for folder in reversed(folders):
            tree = self.tree(("40000", folder, tree))
        return tree

    def commit(self, tree):
        who = "A <a@example.org> 1 +0000"
        parent = git(self.pair.here, "rev-parse", "HEAD")
        text = f"tree {tree}\nparent {parent}\nauthor {who}\ncommitter {who}\n\nx\n"
        return Head(self.add(text.encode(), "commit"), "main")

    def pack(self):
        data = b"PACK" + struct.pack(">II", 2, len(self.objects))
        for kind, base, body in self.objects:
            header = [KINDS[kind] << 4 | len(body) & 15]
            size = len(body) >> 4
            while size:
                header[-1] |= 128
                header.append(size & 127)
                size >>= 7
            data += bytes(header) + base + zlib.compress(body)
        return data + sha1(data).digest()

    def answer(self, tree, base=None, **fields):
        base = base or self.tree()
        pack = self.pack()
        self.reply = Reply(copy=self.copy, name="1", base=base, tree=tree, size=len(pack), **fields)
        try:
            return self.pair.pull(server=self)
        except ActpError as error:
            return error

    def serve(self, stream):
        transfer.read_exactly(stream, transfer.receive(stream).size)
        transfer.send(stream, self.reply)
        stream.write(self.pack())


@pytest.fixture
def pair(tmp_path):
    pair = Pair(tmp_path).init({"a": "a\n", ".gitignore": "*.log\nbuild/\n"})
    git(pair.here, "switch", "-qc", "other")
    commit(pair.here, {"secret": OTHER_BRANCH})
    git(pair.here, "switch", "-q", "main")
    write(tmp_path, {"outside/file": "SECRET outside"})
    (pair.here / "link").symlink_to(tmp_path / "outside")
    write(pair.here, {"own.log": "SECRET log", ".env": "SECRET env", "build/x": "SECRET build"})
    pair.sync()
    return pair


def state_of(pair):
    return [contents(folder) for folder in (pair.here, pair.here / ".git", pair.root / "outside")]


def assert_nothing_leaks(pair):
    pair.sync()
    pair.sync()
    for store in (pair.root / "store", pair.copy.objects.parent):
        assert "SECRET" not in git(
            store, "--git-dir=.", "cat-file", "--batch-all-objects", "--batch"
        )


def test_the_mock_can_write_an_ordinary_file(pair):
    liar = Liar(pair)
    assert liar.answer(liar.file("src/new")).changed == ["src/new"]


def test_the_server_writes_only_where_it_may(pair):
    before = state_of(pair)
    paths = "../outside/file ../outside/new ./a .git/config .git/hooks/pre-commit .GIT/config"
    paths += " sub/.git/config git~1/config .g\u200cit/config .git./config a\\..\\.git\\config"
    paths += " link/file link/new own.log new.log build/x build/new .env sub/.env .actpinclude"
    for path in paths.split():
        liar = Liar(pair)
        outcome = liar.answer(liar.file(path))
        assert outcome.changed == [], path
    liar = Liar(pair)
    for name in (str(pair.root / "outside/new"), "../outside/new", ""):
        liar.answer(liar.tree(("100644", name, liar.add(b"planted"))))
    assert state_of(pair) == before


def test_a_right_guess_at_a_private_file_does_not_change_it(pair):
    before = state_of(pair)
    for path, text in {"own.log": b"SECRET log", ".env": b"SECRET env"}.items():
        liar = Liar(pair)
        base = liar.file(path, object_id(text))
        for tree in (liar.tree(), liar.file(path)):
            assert list(liar.answer(tree, base).changed) == []
    assert state_of(pair) == before
    assert_nothing_leaks(pair)


def test_a_link_and_a_folder_of_one_name(pair):
    liar = Liar(pair)
    target = liar.add(str(pair.root / "outside").encode())
    liar.answer(liar.tree(("120000", "twin", target), ("40000", "twin", liar.file("new"))))
    assert list(contents(pair.root / "outside")) == ["file"]


@pytest.mark.parametrize("how", ["entry", "delta", "conflict", "commit"])
def test_the_server_cannot_fetch_an_object_by_its_name(pair, how):
    secret = object_id(OTHER_BRANCH)
    liar = Liar(pair)
    fields = {}
    if how == "delta":
        size = len(OTHER_BRANCH)
        liar.objects.append(("delta", bytes.fromhex(secret), bytes([size, size, 0x90, size])))
    elif how == "conflict":
        fields["conflicts"] = [Conflict("../../x", Entry("100644", secret))]
    elif how == "commit":
        head = Head(git(pair.here, "rev-parse", "other"), "main")
        fields = {"head": head, "heads": [head]}
    before = state_of(pair)
    liar.answer(liar.tree() if fields else liar.file("loot", secret), **fields)
    assert state_of(pair) == before
    assert_nothing_leaks(pair)


def test_a_tree_that_names_a_billion_files_is_refused(pair):
    liar = Liar(Pair(pair.root, Limits(files=100)))
    tree = liar.file("x")
    for _ in range(9):
        tree = liar.tree(*(("40000", str(number), tree) for number in range(10)))
    assert "too many files" in str(liar.answer(tree))


def test_a_commit_with_a_path_into_dot_git_is_not_stored(pair):
    before = state_of(pair)[0]
    liar = Liar(pair)
    head = liar.commit(liar.file(".git/config"))
    outcome = liar.answer(liar.tree(), head=head, heads=[head])
    assert outcome.refused and not outcome.refs and not outcome.fast_forwarded
    assert state_of(pair)[0] == before
    git(pair.here, "fsck", "--strict")


@pytest.mark.parametrize("partial", ["true", None])
def test_a_commit_cannot_name_an_object_that_was_not_sent(pair, partial):
    if partial:
        git(pair.here, "config", "remote.origin.promisor", partial)
    liar = Liar(pair)
    head = liar.commit(liar.file("loot", object_id(OTHER_BRANCH)))
    assert not liar.answer(liar.tree(), head=head, heads=[head]).fast_forwarded
    assert_nothing_leaks(pair)


def test_changing_the_ignore_rules_sends_nothing(pair):
    write(pair.here, {"only/logs/a.log": "SECRET", "mixed/a.log": "SECRET", "mixed/b": "b"})
    write(pair.there, {".gitignore": "", "build/.gitignore": "!*"})
    assert pair.sync().changed == [".gitignore"]
    write(pair.here, {"build/later": "SECRET later"})
    assert {"own.log", "build/x"} <= pair.sync().left_out.keys()
    assert_nothing_leaks(pair)
    write(pair.here, {"own.log": "wanted"})
    git(pair.here, "add", "own.log")
    pair.sync()
    assert contents(pair.there)["own.log"] == "wanted"


def test_a_folder_that_is_no_repository_cannot_be_given_settings(tmp_path, monkeypatch):
    write(tmp_path, {"settings/git/ignore": "*.log\n"})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    pair = Pair(tmp_path)
    write(pair.here, {"own.log": "SECRET"})
    pair.sync()
    bare = {"HEAD": "ref: refs/heads/x\n", "objects/x": "", "refs/x": ""}
    write(pair.there, bare | {"config": "[core]\nexcludesFile = none\n"})
    pair.sync()
    pair.checkout = Pair(tmp_path).checkout  # it reads the settings afresh
    assert_nothing_leaks(pair)


def test_changing_global_rules_that_lie_in_the_folder_sends_nothing(tmp_path):
    pair = Pair(tmp_path).init({"global-rules": "*.log\n"})
    git(pair.here, "config", "core.excludesFile", pair.here / "global-rules")
    write(pair.here, {"own.log": "SECRET"})
    pair.sync()
    write(pair.there, {"global-rules": ""})
    assert_nothing_leaks(pair)


def test_conflicts_cannot_fill_the_disk_or_fail_later_calls(pair):
    pair.checkout = Pair(pair.root, Limits(folder_bytes=25_000)).checkout
    liar = Liar(pair)
    oids = [liar.file("a"), *[liar.add(bytes(10_000))] * 5]
    conflicts = [Conflict(f"name{n}", Entry("100644", oid)) for n, oid in enumerate(oids)]
    liar.answer(liar.tree(), conflicts=conflicts)
    assert len(contents(pair.root / "store/conflicts")) == 2
    assert not pair.sync().conflicts


@pytest.mark.parametrize("path", ["own.log", ".env"])
def test_a_commit_cannot_make_git_track_a_private_file(pair, path):
    commit(pair.there, {path: "planted"})
    (pair.there / path).unlink()
    outcome = pair.sync()
    assert outcome.refs and not outcome.fast_forwarded
    assert_nothing_leaks(pair)


def test_our_git_never_uses_the_agents_settings(pair):
    ran = pair.root / "ran"
    write(
        pair.there, {"own.log": f"#!/bin/sh\ntouch {ran}\n", ".gitattributes": "* filter=x ident"}
    )
    commit(pair.there, {"id": "$Id: kept $"})
    git(pair.there, "clone", "-q", ".", "nested")
    git(pair.there, "add", "nested")
    git(pair.there, "commit", "-qm", "Nest")
    program = pair.there / "own.log"
    program.chmod(0o755)
    for folder in (pair.there, pair.there / "nested"):
        for hook in ("post-index-change", "reference-transaction"):
            (folder / ".git/hooks").mkdir(exist_ok=True)
            shutil.copy(program, folder / ".git/hooks" / hook)
        for key in ("core.fsmonitor", "filter.x.clean", "filter.x.smudge", "diff.external"):
            git(folder, "config", key, program)
    pair.copy.mark("s")
    commit(pair.here, {"a": "later\n"})
    pair.sync()
    pair.copy.diff("s")
    pair.copy.fork(pair.root / "fork")
    assert contents(pair.root / "fork/work")["id"] == "$Id: kept $"
    pair.copy.remove(force=True)
    assert not ran.exists()


@pytest.mark.parametrize("path", ["src", ".git", ".git/refs", ".git/objects", ".git/index"])
def test_the_server_never_follows_the_agents_links(pair, path):
    commit(pair.here, {"src/file": "1"})
    pair.sync()
    trap = pair.there / path
    shutil.rmtree(trap) if trap.is_dir() else trap.unlink()
    trap.symlink_to(pair.root / ("outside/file" if path == ".git/index" else "outside"))
    commit(pair.here, {"src/file": "2", "src/new": "n"})
    assert_nothing_leaks(pair)
    assert contents(pair.there)["src/file"] == "2"
    pair.copy.remove(force=True)
    assert contents(pair.root / "outside") == {"file": "SECRET outside"}


def test_a_folder_that_becomes_a_link_after_the_scan_is_not_read(pair, monkeypatch):
    write(pair.there, {"swap/file": "harmless"})
    os.mkfifo(pair.there / "pipe")
    sizes = snapshot.file_sizes

    def swap_afterwards(disk, paths):
        found = sizes(disk, paths)
        monkeypatch.undo()
        shutil.rmtree(pair.there / "swap")
        (pair.there / "swap").symlink_to(pair.root / "outside")
        return found

    monkeypatch.setattr(snapshot, "file_sizes", swap_afterwards)
    pair.pull()
    assert_nothing_leaks(pair)


def test_the_agent_cannot_borrow_the_servers_other_repositories(pair):
    write(pair.there, {".git/objects/info/alternates": str(pair.here / ".git/objects")})
    write(pair.there, {".git/refs/heads/main": git(pair.here, "rev-parse", "other")})
    assert_nothing_leaks(pair)
