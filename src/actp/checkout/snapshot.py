"""A folder as a Git tree. The store's index remembers which files need no new hash."""

import stat
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from actp.checkout.disk import Disk
from actp.checkout.git import Git, join, split
from actp.checkout.records import Entry, Limits
from actp.checkout.store import Store

NESTED = "is a repository of its own"


def scan(git: Git) -> tuple[list[str], list[str]]:
    """The index's files that may have changed, and new files that are not ignored.

    A new path that ends in a slash is another repository.
    """
    with ThreadPoolExecutor(1) as pool:
        new = pool.submit(git.run, "ls-files", "-z", "--others", "--exclude-standard")
        changed = git.run("diff-files", "-z", "--name-only", "--ignore-submodules=all")
        return split(changed), split(new.result())


def file_sizes(disk: Disk, paths: list[str]) -> dict[str, int]:
    """Of those that are files or links."""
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


def past_limits(sizes: Mapping[str, int], limits: Limits) -> str | None:
    """Says which limit the files pass together, if any."""
    if len(sizes) > limits.files:
        return f"{len(sizes):,} files, and the limit is {limits.files:,}"
    if (total := sum(sizes.values())) > limits.folder_bytes:
        return f"{total >> 20:,} MiB of files, and the limit is {limits.folder_bytes >> 20:,} MiB"
    return None
