"""Three-way merges of one file, and of trees. Nothing here touches the folder."""

import re
from collections import defaultdict
from collections.abc import Iterable

from actp.checkout.disk import File
from actp.checkout.git import GitFailed
from actp.checkout.records import LINK, Change, Conflict, Entry
from actp.checkout.store import Store, object_id

_LINE = re.compile(rb"^(.*?)(\r?\n)", re.MULTILINE)


class Conflicting(Exception):
    pass


def load(store: Store, entry: Entry | None) -> File | None:
    return File(entry.mode, store.read(entry.oid)) if entry else None


def keep(store: Store, file: File | None, *stored: Entry | None) -> Entry | None:
    """Stores the file and returns its entry. Skips the write if one of `stored` has its content."""
    if not file:
        return None
    oid = object_id(file.data)
    if not any(entry and entry.oid == oid for entry in stored):
        store.write(file.data)
    return Entry(file.mode, oid)


def merge(store: Store, base: File | None, ours: File | None, theirs: File | None) -> File | None:
    """None is an absent file. Raises Conflicting."""
    if ours in (base, theirs):
        return theirs
    if theirs == base:
        return ours
    if not base or not ours or not theirs or LINK in (base.mode, ours.mode, theirs.mode):
        raise Conflicting
    mode = theirs.mode if ours.mode == base.mode else ours.mode
    return File(mode, _merge_lines(store, base.data, ours.data, theirs.data))


def _merge_lines(store: Store, base: bytes, ours: bytes, theirs: bytes) -> bytes:
    if ours in (base, theirs):
        return theirs
    if theirs == base:
        return ours
    for name, data in (("ours", ours), ("base", base), ("theirs", theirs)):
        (store.scratch / name).write_bytes(data)
    try:
        store.git.run("merge-file", "-q", "scratch/ours", "scratch/base", "scratch/theirs")
    except GitFailed:  # also for binary files
        raise Conflicting from None
    return (store.scratch / "ours").read_bytes()


def merge_into_tree(
    store: Store, tree: str, changes: list[Change], conflicts: list[Conflict]
) -> str:
    """On a conflict the change wins, and the tree's side is added to `conflicts`."""
    current = store.find(tree, (change.path for change in changes))
    edits = {}
    for change in changes:
        edits[change.path] = change.new
        if (ours := current.get(change.path)) not in (change.old, change.new):
            try:
                sides = (load(store, entry) for entry in (change.old, ours, change.new))
                edits[change.path] = keep(store, merge(store, *sides))
            except Conflicting:
                conflicts.append(Conflict(change.path, ours))
    merged = store.edit(tree, edits)
    # A file displaces a folder of its name, and a folder a file.
    displaced = (change for change in store.changes(tree, merged) if change.path not in edits)
    conflicts += [Conflict(change.path, change.old) for change in displaced]
    return merged


def reverse(changes: Iterable[Change]) -> list[Change]:
    return [Change(change.path, change.new, change.old) for change in changes]


def uses_crlf(file: File | None) -> bool:
    if not file or file.mode == LINK or b"\0" in file.data:
        return False
    return 0 < file.data.count(b"\r\n") == file.data.count(b"\n")


def with_crlf(file: File | None) -> File | None:
    if not file or file.mode == LINK or b"\0" in file.data:
        return file
    return File(file.mode, file.data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))


def differs_in_line_ends(file: File, stored: File) -> bool:
    """As does a file with mixed line ends, which Git stores with LF alone."""
    if file == stored or file.mode == LINK or b"\0" in file.data:
        return False
    return File(file.mode, file.data.replace(b"\r\n", b"\n")) == stored


def with_line_ends_of(model: File, file: File) -> File:
    """A line that is in `model` ends as it does there. Any other ends as the one before it."""
    if file.mode == LINK or b"\0" in file.data:
        return file
    ends = defaultdict[bytes, list[bytes]](list)
    for line, end in reversed(_LINE.findall(model.data)):
        ends[line].append(end)
    last = b"\n"

    def convert(match: re.Match[bytes]) -> bytes:
        nonlocal last
        last = ends[match[1]].pop() if ends[match[1]] else last
        return match[1] + last

    return File(file.mode, _LINE.sub(convert, file.data))
