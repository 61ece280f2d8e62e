"""A folder on the server that an agent writes. Nothing in it is trusted.

Git only lists the files that may have changed. We read them ourselves, never through a link.
"""

import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from actp.checkout import pruning, snapshot
from actp.checkout.apply import Applier
from actp.checkout.copy_git import CopyGit
from actp.checkout.disk import Blocked, Disk, is_safe
from actp.checkout.git import decode, join
from actp.checkout.marks import Marks
from actp.checkout.merge import keep, merge_into_tree
from actp.checkout.records import SUBMODULE, Entry, FileStat, Head, Limits, Position
from actp.checkout.store import Store, replace_file
from actp.errors import ActpError

REMOVAL_PASSES = 100  # each opens one more level of unreadable folders
NAMED_OMISSIONS = 200
MODULES_BYTES = 100_000
_SUBMODULE_PATH = re.compile(r"^[ \t]*path[ \t]*= ?([^\r\n]+)", re.MULTILINE)
# This file outranks every .gitattributes, so that the agent's have no effect on our Git.
_NO_ATTRIBUTES = b"* -text -crlf !eol -filter -ident !working-tree-encoding !diff !merge\n"
_UNUSED = "unused"  # exists from when the folder appears until the state says so


class Workspace:
    def __init__(self, folder: Path, store: Path, limits: Limits | None = None) -> None:
        self.folder = folder
        self.limits = limits or Limits()
        self._store = Store(store, self.limits)
        self._disk = Disk(folder, self.limits.file_bytes)
        self._dot_git = CopyGit(self._disk, self._store)
        self._applier = Applier(self._store, self._disk, incoming_wins=True)
        self._marks = Marks(self._store)
        self._git = self._store.git.inside(folder)
        self._left_out: dict[str, str] = {}

    @contextmanager
    def _locked(self, build: bool = True) -> Iterator[None]:
        with self._store.locked():
            if not (self._store.path / "info/attributes").exists():
                replace_file(self._store.path / "info/attributes", _NO_ATTRIBUTES)
            self._applier.recover()
            if build and (planned := self._store.state.planned):
                self._create(planned, self._store.state.position)
            yield

    def tree(self) -> str:
        """The name of a snapshot of the folder as it is."""
        with self._locked():
            return self._snapshot()

    def mark(self, name: str) -> None:
        """Remembers the folder as it is, unless this name has been marked before."""
        with self._locked():
            if not self._marks.has(name):
                self._marks.add(name, self._all_work())
                self._prune_if_due()

    def keep_folder(self, path: str) -> None:
        """Keeps a subfolder in which a session starts, even when its last file goes."""
        with self._locked(build=False):
            self._store.keep_folder(path)

    def has_mark(self, name: str) -> bool:
        return self._marks.has(name)

    def diff(self, name: str | None = None, stat: bool = False, path: str | None = None) -> bytes:
        """What has changed since the mark, less what a client sent. A fork starts with a mark
        that has no name."""
        with self._locked():
            return self._store.patch(self._marks.baseline(name), self._all_work(), stat, path)

    def changed_files(self, name: str | None = None) -> list[FileStat]:
        with self._locked():
            return self._store.count_lines(self._marks.baseline(name), self._all_work())

    def _all_work(self) -> str:
        """A snapshot, with the work that waits for other branches."""
        tree = self._snapshot()
        for parked in self._store.state.parked.values():
            changes = self._store.changes(parked.base, parked.tree)
            tree = merge_into_tree(self._store, tree, changes, [])
        return tree

    def fork(
        self, path: Path, folder: Path | None = None, build: bool = True, as_sent: bool = False
    ) -> None:
        """Makes a copy of the folder as it stands, to be opened as `Copy(path, limits, folder)`.

        Without `build` only the snapshot is kept, and the copy's own `build` writes the files.
        With `as_sent` it has what a client last sent, and none of the work that waits for it.
        """
        folder = folder or path / "work"
        for each in (path, folder):
            if each.exists() and any(each.iterdir()):
                raise ActpError(f"{each} exists already.")
        fork = Workspace(folder, path / "store", self.limits)
        try:
            with self._locked():
                if as_sent and (tree := self._store.state.base):
                    position = self._store.state.position
                else:
                    position = self._position()
                    tree = self._with_listed(self._snapshot())
                fork._store.create()
                _link_objects(self._store.objects, fork._store.objects)
                shallow = self._store.shallow
            fork._plan(tree, position, shallow)
            if build:
                fork.build()
        except BaseException:
            remove_tree(path)
            raise

    def _with_listed(self, tree: str) -> str:
        if self._store.state.base:  # a copy has them already
            return tree
        listed = snapshot.listed(self._git, self._disk, "--others")
        return self._store.edit(tree, self._hash(listed, listed))

    def _plan(self, tree: str, position: Position | None, shallow: list[str]) -> None:
        with self._locked():
            self._store.update_shallow(shallow)
            self._marks.add(None, tree)
            self._store.state.planned = tree
            self._store.state.position = position
            self._store.save()

    def build(self) -> None:
        """Writes a fork's files, unless that has been done. Every other call does so too."""
        with self._locked():
            pass

    def _prune_if_due(self) -> None:
        if not self._store.state.uploaded and pruning.is_due(self._store):
            self._marks.forget_old()
            pruning.prune(self._store, self._dot_git.borrowed)

    def _head(self) -> Head | None:
        """What is checked out, if the store has its commit or can get it."""
        head = self._dot_git.head()
        state = self._store.state
        if not head or not head.commit or (state.position and head == state.position.head):
            return head
        if head.commit not in state.commits:
            self._dot_git.import_objects()
            self._store.update_shallow(self._dot_git.shallow() if not state.base else [])
            if not self._store.git.succeeds("cat-file", "-e", f"{head.commit}^{{commit}}"):
                return None
            state.commits = [head.commit]
        return head

    def _position(self) -> Position | None:
        known = self._store.state.position
        if not (head := self._head()) or (known and known.head == head):
            return known if head else None
        return Position(
            head, self._store.tree_of(head.commit), author=known.author if known else None
        )

    def _snapshot(self) -> str:
        state = self._store.state
        if not state.tree and (position := self._position()):  # tracked files may be ignored
            self._check_tree(position.staged)
            self._git.run("read-tree", position.staged)
            state.staged = position.staged
        changed, new = snapshot.scan(self._store, self._git, self._disk)
        self._left_out = {path[:-1]: snapshot.NESTED for path in new if path.endswith("/")}
        self._left_out |= dict.fromkeys(self._filled_submodules(), "is a submodule with new files")
        entries = self._hash({*changed, *new, *state.touched, *self._committed()}, new)
        dirty = self._store.path / "dirty"  # exists while the index is ahead of the snapshot
        known = self._store.find(state.tree, entries) if state.tree and entries else {}
        if not self._disk.has_modes:
            entries |= {
                p: Entry(known[p].mode, e.oid) for p, e in entries.items() if e and p in known
            }
        if (
            changed
            or dirty.exists()
            or not state.tree
            or any(e != known.get(p) for p, e in entries.items())
        ):
            dirty.touch()
            snapshot.set_entries(self._git, entries)
            snapshot.record(self._store, self._git)
        state.touched = []
        self._store.save()
        dirty.unlink(missing_ok=True)
        assert state.tree
        return state.tree

    def _filled_submodules(self) -> list[str]:
        """Those that have files but were never checked out. Git does not look inside them."""
        tree = self._store.state.base
        if not tree or not (file := self._disk.open(".gitmodules")):
            return []
        with file:
            paths = _SUBMODULE_PATH.findall(decode(file.read(MODULES_BYTES)))
        entries = self._store.find(tree, filter(is_safe, paths))
        folders = {p: self._disk.names(p) for p, e in entries.items() if e.mode == SUBMODULE}
        return [f"{path}/" for path, names in folders.items() if names and ".git" not in names]

    def _committed(self) -> set[str]:
        """Files that the agent's commits add, and that no snapshot has. They may be ignored."""
        store = self._store
        shown = store.state.shown
        if not shown or not store.state.tree or (head := self._head()) in (None, shown.head):
            return set()
        assert head
        try:
            changes = store.changes(store.tree_of(shown.head.commit), store.tree_of(head.commit))
        except ActpError:  # a partial clone may lack the trees
            return set()
        added = {change.path for change in changes if change.new and not change.old}
        return added - store.find(store.state.tree, added).keys()

    def _within_limits(self, paths: list[str], sizes: dict[str, int], new: list[str]) -> list[str]:
        limit = self.limits.file_bytes
        over = {p: f"is larger than {limit >> 20} MiB" for p, size in sizes.items() if size > limit}
        rest = {path: size for path, size in sizes.items() if path not in over}
        if problem := snapshot.past_limits(rest, self.limits):
            over |= dict.fromkeys(new, f"is among {problem}")
        self._left_out |= dict(sorted(over.items())[:NAMED_OMISSIONS])
        return [path for path in paths if path not in over]

    def _hash(self, candidates: Iterable[str], new: list[str]) -> dict[str, Entry | None]:
        paths = list(filter(is_safe, candidates))
        entries = {}
        for path in self._within_limits(paths, snapshot.file_sizes(self._disk, paths), new):
            try:
                entries[path] = keep(self._store, self._disk.read(path))
            except (Blocked, OSError):
                self._left_out[path] = "could not be read"
        return entries

    def _create(self, tree: str, position: Position | None) -> None:
        """Builds the folder where no agent is yet, so Git itself may write it."""
        store = self._store
        self._check_tree(tree)
        building = store.scratch / "work"
        building.mkdir()
        git = store.git.inside(building)
        (store.path / "index").unlink(missing_ok=True)
        git.run("-c", "core.protectHFS=true", "-c", "core.protectNTFS=true", "read-tree", tree)
        git.run("-c", "checkout.workers=0", "checkout-index", "--all", "-u")
        store.state.tree = tree
        if position:
            dot_git = CopyGit(Disk(building, self.limits.file_bytes), store)
            dot_git.create()
            dot_git.set_head(position.head)
            dot_git.set_author(position.author)
            dot_git.set_shallow()
            self._stage(dot_git, position.staged, tree)
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self._clear_folder()
        (store.path / _UNUSED).touch()
        building.rename(self.folder)
        store.state.planned = None
        store.state.base = tree
        store.state.position = position
        store.state.shown = position
        store.save()
        (store.path / _UNUSED).unlink()

    def _clear_folder(self) -> None:
        """One that an agent may have worked in is kept, although its store was lost."""
        if (self._store.path / _UNUSED).exists() or not any(self.folder.glob("*")):
            remove_tree(self.folder)
        else:
            self.folder.rename(f"{self.folder}.old-{secrets.token_hex(3)}")

    def _check_tree(self, tree: str) -> None:
        listed = self._store.git.run("ls-tree", "-r", "-t", "-l", tree)
        sizes = list(map(int, re.findall(rb"^\d+ blob \w+ +(\d+)\t", listed, re.MULTILINE)))
        room = min(self.limits.folder_bytes, self.limits.copy_bytes or self.limits.folder_bytes)
        if len(sizes) > self.limits.files or sum(sizes) > room:
            raise ActpError(
                f"The folder has {len(sizes):,} files and {sum(sizes) >> 20:,} MiB. A copy may "
                f"have {self.limits.files:,} and {room >> 20:,} MiB. Have Git ignore some."
            )

    def _stage(self, dot_git: CopyGit, staged: str, tree: str) -> None:
        """Gives the agent's Git an index, with what ours knows of unchanged files."""
        changes = self._store.changes(staged, tree)
        path = self._store.scratch / "index"
        shutil.copy2(self._store.path / "index", path)
        if staged != self._store.state.tree:
            self._store.git.using(GIT_INDEX_FILE=path).run("read-tree", "--reset", "-i", staged)
        deleted = {c.path: c.old.oid for c in changes if c.old and not c.new}
        held = self._store.present(deleted.values())
        if unfetched := [name for name, oid in deleted.items() if oid not in held]:
            git = self._store.git.inside(self._store.scratch).using(GIT_INDEX_FILE=path)
            git.run("update-index", "--skip-worktree", "-z", "--stdin", feed=join(unfetched))
            dot_git.allow_missing_objects()
        dot_git.set_index(path.read_bytes())


def _link_objects(source: Path, target: Path) -> None:
    """Shares objects by hard links, which is safe: none changes, and no agent can write a store."""
    for folder in source.iterdir():
        (target / folder.name).mkdir(exist_ok=True)
        for file in folder.iterdir():
            try:
                os.link(file, target / folder.name / file.name)
            except FileExistsError:
                continue
            except OSError:
                shutil.copyfile(file, target / folder.name / file.name)


def remove_tree(path: Path) -> None:
    """Also what Git or a build has made read-only."""

    def make_writable(call: Callable[..., object], name: str, error: object) -> None:
        for each in (Path(name).parent, Path(name)):
            # A link must not lead the change of mode elsewhere.
            with suppress(OSError, ValueError):
                if each.resolve() == real / each.relative_to(path):
                    each.chmod(stat.S_IRWXU)

    real = path.resolve()
    for _ in range(REMOVAL_PASSES):
        if not os.path.lexists(path):
            return
        shutil.rmtree(path, onerror=make_writable)
    raise ActpError(f"Could not remove {path}.")
