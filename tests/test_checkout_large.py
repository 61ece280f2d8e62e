"""The short cuts that only a large folder takes, with their thresholds lowered."""

import os
from pathlib import Path

import pytest
from support.copies import LINES, Pair, commit, contents, edit, git, write

from actp.checkout import packs, snapshot


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "LARGE_INDEX_BYTES", 0)
    monkeypatch.setattr(snapshot, "LAGGING_FILES", 6)
    monkeypatch.setattr(packs, "SEARCH_OBJECTS", 3)
    files = {f"part{number % 3}/{number}": f"{number}\n" for number in range(12)}
    return Pair(tmp_path).init(files | {"a": LINES, "dos": "1\r\n", ".gitignore": ""})


def test_a_first_copy_goes_in_parts(pair):
    pair.sync()
    assert contents(pair.there) == contents(pair.here)
    git(pair.there, "fsck", "--full")


def test_a_first_copy_sends_the_packs_that_the_store_has_made(pair, monkeypatch):
    sent = []
    import_pack = packs.import_pack

    def note(store, file):
        sent.append(Path(file.name).read_bytes())
        import_pack(store, file)

    monkeypatch.setattr(packs, "import_pack", note)
    pair.push()
    made = [path.read_bytes() for path in (pair.root / "store/objects/pack").glob("*.pack")]
    assert len(made) == 5 and sorted(sent) == sorted(made)


def test_a_pack_with_a_file_that_is_no_longer_there_is_not_sent(pair):
    pair.checkout.check()
    old = git(pair.here, "rev-parse", "HEAD:a")
    commit(pair.here, {"a": "new"})
    pair.push()
    assert contents(pair.there) == contents(pair.here)
    assert old not in git(pair.there, "cat-file", "--batch-all-objects", "--batch-check")


def test_snapshots_are_right_while_the_index_lags_and_once_it_has_caught_up(pair):
    pair.sync()
    steps = [
        lambda: edit(pair.here, "a", "line 1", "mine"),
        lambda: git(pair.here, "checkout", "a"),
        lambda: write(pair.here, {"new": "1", "part0/0": None}),
        lambda: write(pair.here, {"new": None, "new/below": "2", "part0/0": "back"}),
        lambda: os.symlink("a", pair.here / "link"),
        lambda: write(pair.here, {f"many/{number}": "x" for number in range(7)}),
        lambda: write(pair.here, {"many/1": None}),
    ]
    for step in steps:
        step()
        pair.push()
        assert contents(pair.there) == contents(pair.here)


def test_line_ends_and_newly_ignored_files_are_treated_as_in_a_small_folder(pair):
    commit(pair.here, {".gitattributes": "* text=auto\n"})
    pair.sync()
    write(pair.here, {"dos": "2\r\n", "later": "sent"})
    pair.push()
    write(pair.here, {".gitignore": "later\n", "later": "private"})
    pair.push()
    write(pair.here, {f"many/{number}": "x" for number in range(7)})
    pair.push()
    assert contents(pair.there)["dos"] == "2\r\n"
    assert contents(pair.there)["later"] == "sent"
