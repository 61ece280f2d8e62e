"""A folder as a Git tree. The store's index remembers which files need no new hash."""

import codecs
import os
import stat
from collections.abc import Collection, Mapping

from actp.checkout.disk import Disk, is_safe
from actp.checkout.git import Git, decode, join, split
from actp.checkout.records import EMPTY_TREE, LINK, Entry, Limits
from actp.checkout.store import Store, replace_file
from actp.errors import ActpError

LIST_FILE = ".actpinclude"
LARGE_INDEX_BYTES = 500_000  # about 5,000 files
LAGGING_FILES = 30
LAGGING_BYTES = 500_000
_NOBODY = "actp <> 0 +0000"
NESTED = "is a repository of its own"


def scan(store: Store, git: Git, disk: Disk) -> tuple[list[str], list[str]]:
    """The index's files that have changed, and new files that are not ignored.

    A new path that ends in a slash is another repository.
    """
    # Git compares the index with HEAD too, which costs nothing while they are alike.
    tree = store.state.tree or store.state.staged or EMPTY_TREE
    commit = store.write(_commit_of(tree), "commit")
    if (store.path / "HEAD").read_bytes() != commit.encode():
        replace_file(store.path / "HEAD", commit.encode())
    # The cache relies on folders' times, which some removable and network disks do not keep.
    cached = os.stat(disk.root).st_dev == os.stat(store.path).st_dev
    settings = ("-c", f"core.untrackedCache={cached}", "-c", "status.showUntrackedFiles=all")
    options = ("--porcelain", "-z", "--no-renames", "--ignore-submodules=all")
    rows = split(git.using(GIT_OPTIONAL_LOCKS=1).run(*settings, "status", *options))
    changed = [row[3:] for row in rows if row[1] not in " ?"]
    return changed, [row[3:] for row in rows if row[1] == "?"]


def _commit_of(tree: str) -> bytes:
    return f"tree {tree}\nauthor {_NOBODY}\ncommitter {_NOBODY}\n\n".encode()


def is_ours(store: Store, commit: str, size: int) -> bool:
    """Whether `scan` made that commit."""
    if size != len(_commit_of(EMPTY_TREE)):
        return False
    return store.read(commit, "commit").endswith(_commit_of("").removeprefix(b"tree "))


def listed(git: Git, disk: Disk, *which: str) -> list[str]:
    """The files that the project lists to be sent, although they are ignored."""
    file = disk.read(LIST_FILE)
    patterns = _patterns(file.data) if file and file.mode != LINK else []
    return split(git.run("ls-files", "-z", *which, "--", *patterns)) if patterns else []


def _patterns(data: bytes) -> list[str]:
    """As Git's pathspecs. A line that cannot mean what it seems to is refused."""
    if b"\0" in data:
        raise ActpError(f"{LIST_FILE} is not UTF-8 text. Save it as UTF-8.")
    patterns = []
    for number, line in enumerate(decode(data.removeprefix(codecs.BOM_UTF8)).splitlines(), 1):
        words = line.strip()
        if not words or words[0] == "#":
            continue
        pattern = words.removeprefix("!").replace("\\", "/").removeprefix("./").strip("/")
        if not is_safe(pattern.replace("*", "x").replace("?", "x")):
            raise ActpError(f"Line {number} of {LIST_FILE} is no path inside the folder: {words!r}")
        patterns.append(f":(glob,exclude){pattern}" if words[0] == "!" else f":(glob){pattern}")
    # Git takes exclusions alone to mean everything else.
    return patterns if any(each.startswith(":(glob)") for each in patterns) else []


def file_sizes(disk: Disk, paths: list[str]) -> dict[str, int]:
    """The sizes of those paths that are files or links."""
    return {
        path: found.st_size
        for path in paths
        if (found := disk.stat(path))
        and (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode))
    }


def set_entries(git: Git, entries: Mapping[str, Entry | None]) -> None:
    lines = [f"0 {'0' * 40}\t{path}" for path, entry in entries.items() if not entry]
    lines += [f"{entry.mode} {entry.oid}\t{path}" for path, entry in entries.items() if entry]
    if lines:
        git.run("update-index", "--add", "--replace", "-z", "--index-info", feed=join(lines))


def record(store: Store, git: Git) -> str:
    """Makes the index the store's last snapshot."""
    store.state.tree = git.text("write-tree", "--missing-ok")
    store.state.touched = []
    return store.state.tree


def add_files(git: Git, paths: list[str]) -> None:
    if paths:
        git.run("update-index", "--add", "--remove", "--replace", "-z", "--stdin", feed=join(paths))


def may_lag(store: Store, sizes: Mapping[str, int], gone: Collection[str]) -> bool:
    """Whether hashing these again at each snapshot costs less than rewriting the index."""
    return (
        (store.path / "index").stat().st_size > LARGE_INDEX_BYTES
        and len(sizes) + len(gone) <= LAGGING_FILES
        and sum(sizes.values()) <= LAGGING_BYTES
    )


def record_apart(store: Store, git: Git, paths: list[str], gone: Collection[str]) -> str:
    """Makes the next snapshot with a small index of its own, and leaves the store's behind."""
    state = store.state
    assert state.tree
    index = store.scratch / "apart"
    index.unlink(missing_ok=True)
    git = git.using(GIT_INDEX_FILE=index)
    set_entries(git, store.find(state.tree, paths))  # Git takes modes and line ends from these
    add_files(git, paths)
    edits: dict[str, Entry | None] = dict.fromkeys([*gone, *paths])
    for row in split(git.run("ls-files", "-z", "--stage")):
        header, _, path = row.partition("\t")
        edits[path] = Entry(*header.split()[:2])
    state.tree = store.edit(state.tree, edits)
    state.lagging = sorted({*state.lagging, *edits})
    state.touched = []
    store.save()
    return state.tree


def catch_up(store: Store, git: Git) -> None:
    """Brings the store's index up to its last snapshot."""
    state = store.state
    if state.tree and state.lagging:
        set_entries(git, dict.fromkeys(state.lagging) | store.find(state.tree, state.lagging))
        state.touched += state.lagging
        state.lagging = []


def past_limits(sizes: Mapping[str, int], limits: Limits) -> str | None:
    """Says which limit the files pass together, if any."""
    if len(sizes) > limits.files:
        return f"{len(sizes):,} files, and the limit is {limits.files:,}"
    if (total := sum(sizes.values())) > limits.folder_bytes:
        return f"{total >> 20:,} MiB of files, and the limit is {limits.folder_bytes >> 20:,} MiB"
    return None
