"""A user's own Git directory for one of the owner's repositories.

It starts as a copy without the objects, which it borrows. Its settings and hooks are links to the
owner's, which a sandbox sees read-only. All of it is the agent's to change, so none is trusted.
"""

import hashlib
import logging
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from actp.agents import homes
from actp.agents.git.disarm import NOT_YET_MADE, harmless_settings
from actp.agents.git.merge import KEPT, after, hold_back, merge
from actp.agents.git.state import GITLINK, INDEX, GitDirectory, State, named_objects, objects_in
from actp.config.writing import make_private_folder, write_private
from actp.system import bubblewrap
from actp.system.links import exactly

log = logging.getLogger(__name__)

JUDGED_ALONE = 50  # of the refs in one exchange, since each takes a run of Git

_LINKED = ("config", "config.worktree", "hooks", "shallow")
_NOT_COPIED = {*_LINKED, "objects", "modules", "worktrees", "lfs", "description", "COMMIT_EDITMSG"}
_NOT_COPIED |= {"rebase-merge", "rebase-apply", "sequencer"}  # each side finishes its own
_STATE_FILES = (
    *("HEAD", "index", "packed-refs", "reftable/tables.list", "logs/refs/stash"),
    *("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"),
)
_STATE_PREFIXES = (*_STATE_FILES, "refs/", "reftable/", "sharedindex.", "commondir", "MERGE_MSG")
_ALTERNATES = "objects/info/alternates"


class _Seen(msgspec.Struct):
    """Both sides when they were last merged. Until then, both were as the first copy is."""

    owners: State
    agents: State


def mount_points(user: str) -> str:
    """The folder that a sandbox sees at bubblewrap.OWNERS_GIT."""
    return os.path.join(os.path.realpath(homes.user_folder(user)), ".git-directories", "owners")


def identity(git: str) -> int:
    """Tells a Git directory from one that is later put in its place."""
    return os.lstat(git).st_ino if os.path.lexists(f"{git}/HEAD") else NOT_YET_MADE


def cover_all(user: str, repositories: list[tuple[str, int]]) -> list[bubblewrap.Cover]:
    """Makes the directories that the user lacks, and returns the mounts that put them in place."""
    root = mount_points(user)
    directories = [PrivateDirectory(root, *each) for each in repositories]
    if missing := [each for each in directories if not each.is_ready()]:
        make_private_folder(root)
        for each in missing:
            each.prepare()
    return [cover for each in directories for cover in each.covers()]


def prepare_ahead(user: str, repositories: Iterable[str]) -> None:
    """Makes the user's directories for those that exist. A start reports any failure."""
    for git in repositories:
        with suppress(OSError):
            if inode := identity(git):
                cover_all(user, [(git, inode)])


class PrivateDirectory:
    """Methods block, and raise ActpError or OSError. `root` is the user's `mount_points`."""

    def __init__(self, root: str, real: str, inode: int) -> None:
        key = f"{_digest(real)}-{inode}"
        self._real = real
        self._inode = inode
        self._mount_point = f"{root}/{key}"
        self._shown_at = f"{bubblewrap.OWNERS_GIT}/{key}"
        self._store = f"{os.path.dirname(root)}/{key}"
        self._own = f"{self._store}/git"
        self._first = f"{self._store}/first"

    def is_ready(self) -> bool:
        return self._inode != NOT_YET_MADE and os.path.lexists(f"{self._own}/HEAD")

    def prepare(self) -> None:
        if self._inode == NOT_YET_MADE and self._note("", "stamp").exists():
            # It belongs to a repository that has been removed since.
            os.rename(self._store, f"{self._store}-{secrets.token_hex(4)}")
        for folder in (self._store, self._mount_point):
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700)
        if self._inode == NOT_YET_MADE:
            os.makedirs(self._own, exist_ok=True)
            return
        with _locked(self._store):
            for part in _parts(self._real):
                self._create(part)

    def covers(self) -> list[bubblewrap.Cover]:
        return [
            bubblewrap.Cover(self._mount_point, self._real),
            bubblewrap.Cover(self._real, self._own, "rw"),
        ]

    def synchronize(self) -> None:
        """Passes changes both ways. If that is cut short, the next call finishes it."""
        if self._inode == NOT_YET_MADE:
            if not identity(self._own) and not identity(self._real):
                return
        elif os.lstat(self._real).st_ino != self._inode:
            raise OSError("it has been replaced")
        with _locked(self._store):
            if identity(self._own) and not self._note("", "stamp").exists():
                self._adopt()
            for part in _parts(self._real):
                self._create(part)
                stamp = self._stamp(part)  # first, so that a change from now on is noticed
                with suppress(FileNotFoundError):
                    if self._note(part, "stamp").read_text() == stamp:
                        continue
                self._merge(part)
                self._note(part, "stamp").write_text(stamp)

    def _adopt(self) -> None:
        """Pairs a repository that the agent has begun with the owner's, which it begins if need be.

        The agent's settings pass once, as far as they are harmless.
        """
        if self._inode != NOT_YET_MADE:
            return
        owners: State = {}
        if not identity(self._real):
            with exactly(self._real) as real:
                homes.put_file(real, "config", harmless_settings(f"{self._own}/config"), 0o644)
            owner = GitDirectory(self._real, "", {})
            owner.create()
            owners = owner.read()
        homes.put_file(self._own, _ALTERNATES, os.fsencode(f"{self._shown_at}/objects\n"))
        homes.put_link(self._own, "config", f"{self._shown_at}/config")
        if not self._note("", "seen").exists():
            write_private(str(self._note("", "seen")), msgspec.json.encode(_Seen(owners, {})))
        self._note("", "stamp").touch()

    def _merge(self, part: str) -> None:
        borrowed = {self._shown_at: self._real}
        owner = GitDirectory(self._real, part, {})
        agent = GitDirectory(self._own, part, borrowed)
        try:
            seen = msgspec.json.decode(self._note(part, "seen").read_bytes(), type=_Seen)
        except FileNotFoundError:
            first = GitDirectory(self._first, part, borrowed).read()
            seen = _Seen(first, first)
        owners = owner.read()
        agents = agent.read()
        changes = merge(owners, seen.owners, agents, seen.agents)
        known = named_objects(owners)
        owner.fetch(agent, objects_in(changes.to_owner) | objects_in(changes.displaced), known)
        offered = set(changes.to_owner)
        hold_back(changes, self._adding_submodules(owner, changes.to_owner, owners))
        # What was held back counts as unseen, so that it is offered again.
        unseen = {key: seen.agents.get(key, "") for key in offered.difference(changes.to_owner)}
        owner.apply(changes.to_owner, owners)
        agent.apply(changes.to_agent, agents)
        now = _Seen(after(owners, changes.to_owner), after(agents, changes.to_agent | unseen))
        if now != seen or not self._note(part, "seen").exists():
            write_private(str(self._note(part, "seen")), msgspec.json.encode(now))
        for name in changes.to_owner:
            if name.startswith(KEPT):
                log.warning("a commit in %r lost its name, and is kept as %r", self._real, name)

    def _adding_submodules(self, owner: GitDirectory, changes: State, owners: State) -> list[str]:
        """The changes whose checkout would have the owner's Git enter a folder of the agent's."""

        def adds_one(some: State) -> bool:
            paths = owner.submodules_added(some, owners)
            return any(not owners.get(INDEX + path, "").startswith(GITLINK) for path in paths)

        named = {key: changes[key] for key in changes if not key.startswith((INDEX, KEPT))}
        if not adds_one(named):
            return []
        ordered = sorted(named)  # HEAD and branches come before what a fetch brings
        groups = [[key] for key in ordered[:JUDGED_ALONE]] + [ordered[JUDGED_ALONE:]]
        keys = []
        for group in groups:
            if adds_one({key: named[key] for key in group}):
                keys += group
        log.warning(
            "a sandbox's %r in %r would add a submodule, and did not pass", keys, self._real
        )
        return keys

    def _create(self, part: str) -> None:
        """Copies a part that the agent lacks. What it has left in that place is moved aside."""
        own = os.path.normpath(os.path.join(self._own, part))
        if os.path.lexists(f"{own}/HEAD"):
            return
        first = os.path.normpath(os.path.join(self._first, part))
        fresh = f"{self._store}/fresh"
        for leftover in filter(os.path.lexists, (first, fresh)):
            shutil.rmtree(leftover)
        self._note(part, "seen").unlink(missing_ok=True)
        owners_stamp = _stamp(os.path.join(self._real, part))
        self._copy(part, fresh, first)
        self._note(part, "stamp").write_text(owners_stamp + _stamp(fresh))
        if parent := os.path.dirname(part):
            homes.make_folder(self._own, parent)
        with exactly(os.path.dirname(own)) as folder:
            place = f"{folder}/{os.path.basename(own)}"
            if self._inode == NOT_YET_MADE and not part:
                # A running sandbox has this very folder mounted. HEAD marks it as whole.
                for name in sorted(os.listdir(fresh), key=lambda name: name == "HEAD"):
                    self._replace(f"{fresh}/{name}", f"{place}/{name}")
            else:
                self._replace(fresh, place)

    def _replace(self, source: str, place: str) -> None:
        with suppress(FileNotFoundError):
            os.rename(place, f"{self._store}/broken-{secrets.token_hex(4)}")
        os.rename(source, place)

    def _copy(self, part: str, fresh: str, first: str) -> None:
        """`first` gets only what the state is read from. Folders with no files are left out."""
        source = os.path.normpath(os.path.join(self._real, part))
        shown = os.path.normpath(os.path.join(self._shown_at, part))
        made = {fresh, first}
        os.mkdir(fresh)
        os.makedirs(first)

        def make_parents(path: str) -> str:
            if (folder := os.path.dirname(path)) not in made:
                os.mkdir(make_parents(folder))
                made.add(folder)
            return path

        for name, file in _files_in(source):
            copies = [fresh, first] if name.startswith(_STATE_PREFIXES) else [fresh]
            _copy_file(file, [make_parents(f"{copy}/{name}") for copy in copies])
        for name in _LINKED:
            os.symlink(f"{shown}/{name}", f"{fresh}/{name}")
        os.symlink(f"{shown}/config", f"{first}/config")
        if os.path.isdir(f"{source}/objects"):
            os.symlink(f"{shown}/objects", f"{first}/objects")
            with open(make_parents(f"{fresh}/{_ALTERNATES}"), "wb") as alternates:
                alternates.write(os.fsencode(f"{shown}/objects\n"))
            for copy in (fresh, first):
                make_parents(f"{copy}/refs/")

    def _stamp(self, part: str) -> str:
        return _stamp(os.path.join(self._real, part)) + _stamp(os.path.join(self._own, part))

    def _note(self, part: str, kind: str) -> Path:
        return Path(f"{self._store}/{_digest(part)}.{kind}")


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    if sys.platform != "linux":
        raise OSError("only Linux has a sandbox")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _files_in(git: str, below: str = "") -> Iterator[tuple[str, str]]:
    """The name of each plain file to copy, with a path to open it by before the next is yielded."""
    with suppress(FileNotFoundError), exactly(f"{git}/{below}".rstrip("/")) as folder:
        for entry in list(os.scandir(folder)):
            name = below + entry.name
            if name in _NOT_COPIED or name.endswith(".lock"):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _files_in(git, f"{name}/")
            elif entry.is_file(follow_symlinks=False):
                yield name, entry.path


def _copy_file(source: str, targets: list[str]) -> None:
    """Also copies its time, by which Git judges its index."""
    if sys.platform != "linux":
        raise OSError("only Linux has a sandbox")
    try:
        descriptor = os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return
    with open(descriptor, "rb", buffering=0):
        found = os.fstat(descriptor)
        for target in targets:
            with open(target, "wb", buffering=0) as copy:
                done = 0
                while sent := os.sendfile(copy.fileno(), descriptor, done, found.st_size - done):
                    done += sent
                os.utime(copy.fileno(), ns=(found.st_atime_ns, found.st_mtime_ns))


def _parts(git: str, part: str = "") -> Iterator[str]:
    """The Git directory and those of its submodules and linked worktrees, parents first."""
    folder = os.path.join(git, part)
    if is_one := os.path.isfile(os.path.join(folder, "HEAD")):
        yield part
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            may_hold_one = entry.name in ("modules", "worktrees") or not is_one
            if may_hold_one and entry.is_dir(follow_symlinks=False):
                yield from _parts(git, os.path.join(part, entry.name))


def _stamp(git: str) -> str:
    """Differs once a ref or the index has changed."""
    git = git.rstrip("/")
    paths = [f"{git}/{name}" for name in _STATE_FILES]
    for folder, _, files in os.walk(f"{git}/refs"):
        paths += [f"{folder}/{name}" for name in files]
    marks = []
    for path in sorted(paths):
        try:
            found = os.lstat(path)
        except OSError:
            continue
        marks.append((path.removeprefix(f"{git}/"), found.st_ino, found.st_mtime_ns))
    return _digest(repr(marks))


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
