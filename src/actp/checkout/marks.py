"""Where each session began, and what the user has sent since. A diff starts from both."""

import hashlib
import os

from msgspec import Struct

from actp.checkout.merge import merge_into_tree
from actp.checkout.records import Change, Conflict, Entry
from actp.checkout.store import Store, replace_file
from actp.errors import ActpError

KEPT_MARKS = 400
KEPT_PUSHES = 500
FOLLOWED_MARKS = 10  # the newest, which last however much the user sends
_PUSHES = "pushes"  # how many were forgotten, then a line for each change of the user's: two trees


class Mark(Struct):
    tree: str
    offset: int  # in the list of the user's changes
    undone: dict[str, Entry | None] = {}  # the agent's versions of files that the user put back


class Marks:
    """All but `has` need the store's lock. A fork's first mark has no name."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def has(self, name: str | None) -> bool:
        return (self._store.path / _file(name)).exists()

    def add(self, name: str | None, tree: str) -> None:
        forgotten, pushes = self._pushes()
        (self._store.path / "marks").mkdir(exist_ok=True)
        self._store.dump(_file(name), Mark(tree, forgotten + len(pushes)))

    def note_push(self, old: str, new: str) -> None:
        if old != new:
            with (self._store.path / _PUSHES).open("a") as file:
                file.write(f"\n{old} {new}")

    def _pushes(self) -> tuple[int, list[str]]:
        path = self._store.path / _PUSHES
        first, *lines = path.read_text().split("\n") if path.exists() else [""]
        return int(first or 0), [line for line in lines if len(line) == 81]

    def baseline(self, name: str | None) -> str:
        return self._advance(_file(name))

    def _advance(self, file: str) -> str:
        if not (mark := self._store.load(file, Mark)):
            raise ActpError("No changes were recorded for this session, or it is too old.")
        forgotten, pushes = self._pushes()
        for line in pushes[mark.offset - forgotten :]:
            self._follow(mark, self._store.changes(*line.split()))
        self._store.dump(file, mark)
        return mark.tree

    def _follow(self, mark: Mark, changes: list[Change]) -> None:
        """Takes a change of the user's into a baseline, but never so that it hides the agent's."""
        store = self._store
        before = store.find(mark.tree, (change.path for change in changes))
        own = []
        for change in changes:
            if change.new == before.get(change.path):
                mark.undone[change.path] = change.old
            elif mark.undone.pop(change.path, change.old) != change.new:
                own.append(change)
        overlaps: list[Conflict] = []
        merged = merge_into_tree(store, mark.tree, own, overlaps)
        mark.tree = store.edit(merged, {each.path: before.get(each.path) for each in overlaps})
        mark.offset += 1

    def forget_old(self) -> None:
        forgotten, pushes = self._pushes()
        oldest = forgotten + max(len(pushes) - KEPT_PUSHES, 0)
        paths = sorted(self._store.path.glob("marks/*.json"), key=os.path.getmtime, reverse=True)
        for rank, path in enumerate(paths):
            file = f"marks/{path.name}"
            mark = self._store.load(file, Mark)
            assert mark
            is_followed = rank < FOLLOWED_MARKS or file == _file(None)
            if is_followed and mark.offset < oldest:
                found = path.stat()
                self._advance(file)
                os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))  # it keeps its rank
            elif not is_followed and (mark.offset < oldest or rank >= KEPT_MARKS):
                path.unlink()
        lines = [str(oldest), *pushes[oldest - forgotten :]]
        replace_file(self._store.path / _PUSHES, "\n".join(lines).encode())


def _file(name: str | None) -> str:
    digest = "start" if name is None else hashlib.sha256(name.encode()).hexdigest()[:32]
    return f"marks/{digest}.json"
