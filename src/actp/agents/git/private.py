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
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from actp.agents import homes
from actp.agents.git.merge import KEPT, after, merge
from actp.agents.git.state import INDEX, GitDirectory, State, objects_in
from actp.config.writing import locked, make_private_folder, write_private
from actp.system import bubblewrap
from actp.system.links import exactly

log = logging.getLogger(__name__)

_LINKED = ("config", "config.worktree", "hooks", "shallow")
_NOT_COPIED = {*_LINKED, "objects", "modules", "worktrees", "lfs"}
_NOT_COPIED |= {"rebase-merge", "rebase-apply", "sequencer"}  # each side finishes its own
_STATE_FILES = (
    *("HEAD", "index", "packed-refs", "reftable/tables.list", "logs/refs/stash"),
    *("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"),
)


class _Seen(msgspec.Struct):
    """Both sides when they were last merged. Until then, both were as the first copy is."""

    owners: State
    agents: State


def mount_points(user: str) -> str:
    """The folder that a sandbox sees at bubblewrap.OWNERS_GIT."""
    return os.path.join(os.path.realpath(homes.user_folder(user)), ".git-directories", "owners")


class PrivateDirectory:
    """Methods block, and raise ActpError or OSError."""

    def __init__(self, user: str, real: str, inode: int) -> None:
        key = f"{_digest(real)}-{inode}"
        self._real = real
        self._inode = inode
        self._mount_point = os.path.join(mount_points(user), key)
        self._shown_at = f"{bubblewrap.OWNERS_GIT}/{key}"
        self._store = os.path.join(os.path.dirname(mount_points(user)), key)
        self._own = os.path.join(self._store, "git")
        self._first = os.path.join(self._store, "first")

    def covers(self) -> list[bubblewrap.Cover]:
        """Makes the directory if need be, and returns the mounts that put it in place."""
        if not os.path.lexists(f"{self._own}/HEAD"):
            make_private_folder(self._store)
            make_private_folder(self._mount_point)
            with locked(self._own):
                for part in _parts(self._real):
                    self._create(part)
        return [
            bubblewrap.Cover(self._mount_point, self._real),
            bubblewrap.Cover(self._real, self._own, writable=True),
        ]

    def synchronize(self) -> None:
        """Passes changes both ways. If that is cut short, the next call finishes it."""
        if os.lstat(self._real).st_ino != self._inode:
            raise OSError("it has been replaced")
        with locked(self._own):
            for part in _parts(self._real):
                self._create(part)
                stamp = self._stamp(part)  # first, so that a change from now on is noticed
                with suppress(FileNotFoundError):
                    if self._note(part, "stamp").read_text() == stamp:
                        continue
                self._merge(part)
                self._note(part, "stamp").write_text(stamp)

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
        known = objects_in({key: owners[key] for key in owners if not key.startswith(INDEX)})
        owner.fetch(agent, objects_in(changes.to_owner) | objects_in(changes.displaced), known)
        owner.apply(changes.to_owner, owners)
        agent.apply(changes.to_agent, agents)
        now = _Seen(after(owners, changes.to_owner), after(agents, changes.to_agent))
        if now != seen or not self._note(part, "seen").exists():
            write_private(str(self._note(part, "seen")), msgspec.json.encode(now))
        for name in changes.to_owner:
            if name.startswith(KEPT):
                log.warning("a commit in %r lost its name, and is kept as %r", self._real, name)

    def _create(self, part: str) -> None:
        """Copies a part that the agent lacks. What it has left in that place is moved aside."""
        own = os.path.normpath(os.path.join(self._own, part))
        if os.path.lexists(f"{own}/HEAD"):
            return
        first = os.path.normpath(os.path.join(self._first, part))
        fresh = os.path.join(self._store, "fresh")
        for leftover in (first, fresh):
            shutil.rmtree(leftover, ignore_errors=True)
        for kind in ("seen", "stamp"):
            self._note(part, kind).unlink(missing_ok=True)
        owners_stamp = _stamp(os.path.join(self._real, part))
        self._copy(part, first)
        shutil.copytree(first, fresh, symlinks=True)
        stamp = owners_stamp + _stamp(fresh)
        if parent := os.path.dirname(part):
            homes.make_folder(self._own, parent)
        with exactly(os.path.dirname(own)) as folder:
            place = os.path.join(folder, os.path.basename(own))
            with suppress(FileNotFoundError):
                os.rename(place, os.path.join(self._store, f"broken-{secrets.token_hex(4)}"))
            os.rename(fresh, place)
        self._note(part, "stamp").write_text(stamp)

    def _copy(self, part: str, target: str) -> None:
        source = os.path.normpath(os.path.join(self._real, part))
        shown = os.path.normpath(os.path.join(self._shown_at, part))
        for folder, folders, files in os.walk(source):
            if folder == source:
                folders[:] = set(folders) - _NOT_COPIED
                files = list(set(files) - _NOT_COPIED)
            os.makedirs(copy := target + folder.removeprefix(source), exist_ok=True)
            for name in files:
                with suppress(FileNotFoundError), exactly(folder) as parent:
                    _copy_file(f"{parent}/{name}", f"{copy}/{name}")
        for name in _LINKED:
            os.symlink(f"{shown}/{name}", f"{target}/{name}")
        if os.path.isdir(f"{source}/objects"):
            os.makedirs(f"{target}/objects/info")
            Path(target, "objects/info/alternates").write_bytes(os.fsencode(f"{shown}/objects\n"))

    def _stamp(self, part: str) -> str:
        return _stamp(os.path.join(self._real, part)) + _stamp(os.path.join(self._own, part))

    def _note(self, part: str, kind: str) -> Path:
        return Path(self._store, f"{_digest(part)}.{kind}")


def _copy_file(source: str, target: str) -> None:
    """Copies a plain file that is no lock, with its time, by which Git judges its index."""
    if sys.platform != "linux":
        raise OSError("only Linux has a sandbox")
    if source.endswith(".lock") or os.path.islink(source) or not os.path.isfile(source):
        return
    with open(os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        with open(target, "wb") as copy:
            shutil.copyfileobj(file, copy)
        found = os.fstat(file.fileno())
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))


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
    paths = [os.path.join(git, name) for name in _STATE_FILES]
    for folder, _, files in os.walk(os.path.join(git, "refs")):
        paths += [os.path.join(folder, name) for name in files]
    marks = []
    for path in sorted(paths):
        with suppress(OSError):
            found = os.lstat(path)
            marks.append((os.path.relpath(path, git), found.st_ino, found.st_mtime_ns))
    return _digest(repr(marks))


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
