"""Merges changes into a folder.

All merging comes first, and its result is stored with the state that is to follow. Then files are
replaced one by one. After a crash the rest is written; after an error or Ctrl-C, what was written
is undone.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from msgspec import Struct

from actp.checkout.disk import TEMPORARY_PREFIX, Blocked, Disk, File, is_safe, parents
from actp.checkout.merge import (
    Conflicting,
    differs_in_line_ends,
    keep,
    load,
    merge,
    reverse,
    uses_crlf,
    with_crlf,
    with_line_ends_of,
)
from actp.checkout.records import LINK, Applied, Change, Conflict, Label, State
from actp.checkout.store import Store
from actp.errors import ActpError

JOURNAL = "applying.json"
UNDO_LOG = "applied.json"
UNDO_TURNS = 50
ATTEMPTS = 20  # at a file that keeps changing
LINK_BYTES = 1000


class Journal(Struct, dict=True):
    steps: list[Change]  # as the files are on disk, line ends included
    state: State
    temporary: str
    label: Label | None = None

    @cached_property
    def needed_folders(self) -> set[str]:
        """The folders that must stay, even while they are empty.

        A process that works in a folder is stranded if that is removed, even for a moment.
        """
        filled = {folder for step in self.steps if step.new for folder in parents(step.path)}
        return filled | set(self.state.entered)


class Applier:
    """`incoming_wins` holds in a copy, where the incoming side is the user's."""

    def __init__(self, store: Store, disk: Disk, incoming_wins: bool) -> None:
        self._store = store
        self._disk = disk
        self._incoming_wins = incoming_wins

    def apply(
        self,
        changes: list[Change],
        label: Label | None = None,
        convert: Callable[[str, File], File] | None = None,
    ) -> list[Change]:
        """Saves the store's state together with the changes, or neither. Conflicts are added to it.

        `convert` gives a new file its line ends. Returns what was written.
        """
        self._check(changes)
        ordered = sorted(changes, key=lambda change: change.new is not None)
        steps = [step for change in ordered if (step := self._plan(change, convert))]
        state = self._store.state
        state.touched = sorted({*state.touched, *(change.path for change in changes)})
        if not steps:
            self._store.save()
            return []
        journal = Journal(steps, state, TEMPORARY_PREFIX + secrets.token_hex(6), label)
        self._store.dump(JOURNAL, journal)
        return self._finish(journal)

    def recover(self) -> None:
        if journal := self._store.load(JOURNAL, Journal):
            self._store.state = journal.state
            for step in journal.steps:
                self._clear_temporary(step, journal.temporary)
            self._finish(journal)

    def _check(self, changes: list[Change]) -> None:
        limits = self._store.limits
        paths = {change.path for change in changes}
        if len(paths) != len(changes) or not all(map(is_safe, paths)):
            raise ActpError("The other side sent a path that cannot be written. Nothing changed.")
        if len(changes) > 2 * limits.files:
            raise ActpError(f"More than {limits.files:,} files were changed. Nothing was applied.")
        if len(changes) > 1:
            check_sizes(self._store, changes)

    def _plan(self, change: Change, convert: Callable[[str, File], File] | None) -> Change | None:
        base = self._load(change, old=True)
        theirs = self._load(change, old=False)
        try:
            ours = self._disk.read(change.path)
        except Blocked:
            return Change(change.path, None, change.new) if change.new else None
        if uses_crlf(ours) and base and b"\r" not in base.data and ours != theirs:
            base = with_crlf(base)
            theirs = with_crlf(theirs)
        elif convert and ours and base and theirs and differs_in_line_ends(ours, base):
            base = ours
            theirs = with_line_ends_of(ours, theirs)
        elif convert and theirs and not base and ours != theirs:
            theirs = convert(change.path, theirs)
        merged = self._merge(change.path, base, ours, theirs)
        if merged == ours:
            return None
        return self._as_change(change, ours, merged)

    def _as_change(self, like: Change, old: File | None, new: File | None) -> Change:
        return Change(like.path, keep(self._store, old, like.old), keep(self._store, new, like.new))

    def _load(self, change: Change, old: bool) -> File | None:
        file = load(self._store, change.old if old else change.new)
        if (
            file
            and file.mode == LINK
            and (b"\0" in file.data or not 0 < len(file.data) < LINK_BYTES)
        ):
            raise ActpError(f"{change.path!r} is not a valid link. Nothing changed.")
        return file and self._disk.as_stored(file)

    def _merge(
        self, path: str, base: File | None, ours: File | None, theirs: File | None
    ) -> File | None:
        try:
            return merge(self._store, base, ours, theirs)
        except Conflicting:
            self._note_conflict(path, ours if self._incoming_wins else theirs)
            return theirs if self._incoming_wins else ours

    def _note_conflict(self, path: str, agents: File | None) -> None:
        conflict = Conflict(path, keep(self._store, agents))
        if conflict not in self._store.state.conflicts:
            self._store.state.conflicts.append(conflict)

    def _finish(self, journal: Journal) -> list[Change]:
        written: list[Change] = []
        try:
            for step in journal.steps:
                if done := self._write(step, journal):
                    written.append(done)
        except OSError as error:
            self._roll_back(written, journal)
            raise ActpError(
                f"Could not write {step.path!r}: {error.strerror}. No file was changed. "
                "Put that right, and the changes will come with the next attempt."
            ) from error
        except KeyboardInterrupt:  # if it were finished later, a repeated `undo` would reverse it
            self._clear_temporary(step, journal.temporary)
            self._roll_back(list(dict.fromkeys([*written, step])), journal)
            raise
        if journal.label:
            self._log(Applied(journal.label, written, journal.temporary))
        self._store.save()
        (self._store.path / JOURNAL).unlink()
        return written

    def _roll_back(self, written: list[Change], journal: Journal) -> None:
        state = self._store.load("state.json", State) or State()
        undoing = Journal(reverse(reversed(written)), state, journal.temporary)
        self._store.state = state
        self._store.dump(JOURNAL, undoing)
        for step in undoing.steps:
            self._write(step, undoing)
        (self._store.path / JOURNAL).unlink()

    def _write(self, step: Change, journal: Journal) -> Change | None:
        """Merges once more if the file has changed since the plan."""
        planned_old = self._load(step, old=True)
        planned_new = self._load(step, old=False)
        for _ in range(ATTEMPTS):
            try:
                ours = self._disk.read(step.path)
                if ours == planned_new:
                    return step
                conflicts = len(self._store.state.conflicts)
                merged = self._merge(step.path, planned_old, ours, planned_new)
                if merged == ours:
                    return None
                if len(self._store.state.conflicts) > conflicts:
                    self._store.dump(JOURNAL, journal)  # the losing side is about to be replaced
                if self._disk.swap(step.path, ours, merged, journal.temporary):
                    if not merged:
                        self._disk.remove_empty_parents(step.path, journal.needed_folders)
                    return self._as_change(step, ours, merged)
            except FileNotFoundError:
                continue
            except Blocked as blocked:
                if not self._incoming_wins:
                    self._note_conflict(step.path, planned_new)
                    return None
                name = blocked.path.rpartition("/")[2]
                self._disk.rename(blocked.path, f"{name[:50]}.agent-{secrets.token_hex(3)}")
        raise OSError(0, "it keeps changing")

    def _clear_temporary(self, step: Change, temporary: str) -> None:
        """Moves the temporary file of an interrupted step into the store.

        It holds part of a file that we were writing, or the file that we had just replaced.
        """
        folder, slash, _ = step.path.rpartition("/")
        with suppress(Blocked):
            if file := self._disk.read(folder + slash + temporary):
                keep(self._store, file)
        self._disk.unlink(folder + slash + temporary)

    def _log(self, applied: Applied) -> None:
        log = undo_log(self._store)
        if applied.changes and not (log and log[-1].name == applied.name):
            log.append(applied)
            newest = list(dict.fromkeys(record.label for record in reversed(log)))[:UNDO_TURNS]
            self._store.dump(UNDO_LOG, [record for record in log if record.label in newest])


def undo_log(store: Store) -> list[Applied]:
    return store.load(UNDO_LOG, list[Applied]) or []


def check_sizes(store: Store, changes: list[Change]) -> None:
    limits = store.limits
    sizes = store.sizes({change.new.oid for change in changes if change.new})
    each = [sizes.get(change.new.oid, 0) for change in changes if change.new]
    if max(each, default=0) > limits.file_bytes or sum(each) > limits.folder_bytes:
        raise ActpError(
            f"The changes are past the limit of {limits.file_bytes >> 20} MiB a file or "
            f"{limits.folder_bytes >> 20} MiB in all. Nothing was applied."
        )
