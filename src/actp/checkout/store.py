"""A private Git directory: its objects, its state and its lock.

It holds only what may be sent to the other side. So a peer that names an object, in a tree or as
the base of a delta, can reach nothing else.
"""

import hashlib
import json
import os
import secrets
import shutil
import subprocess
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import FileLock

from actp.checkout.git import Git, decode, encode, join, split
from actp.checkout.records import FORMAT, SUBMODULE, TREE, Change, Entry, FileStat, Limits, State
from actp.errors import ActpError

T = TypeVar("T")

_CONFIG = """[core]
repositoryformatversion = 0
bare = false
looseCompression = 1
[pack]
compression = 1
"""


def to_json(value: object) -> bytes:
    """msgspec's own JSON refuses file names that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def replace_file(path: Path, data: bytes) -> None:
    temporary = path.with_name(f"tmp_{secrets.token_hex(8)}")
    try:
        temporary.write_bytes(data)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def object_id(data: bytes, kind: str = "blob") -> str:
    digest = hashlib.sha1(f"{kind} {len(data)}\0".encode(), usedforsecurity=False)
    digest.update(data)
    return digest.hexdigest()


class Store:
    """All but `locked` and `create` need the lock."""

    def __init__(self, path: Path, limits: Limits) -> None:
        self.path = path
        self.limits = limits
        self.objects = path / "objects"
        self.scratch = path / "scratch"
        self.state = State()
        self.git = Git(path).using(
            GIT_DIR=path,
            GIT_CONFIG_GLOBAL=os.devnull,
            GIT_CONFIG_NOSYSTEM=1,
            GIT_ATTR_NOSYSTEM=1,
            XDG_CONFIG_HOME=path,
        )
        self._reader: subprocess.Popen[bytes] | None = None

    def create(self) -> None:
        if (self.path / "HEAD").exists():
            return
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("objects/pack", "objects/info", "refs", "info", "scratch", "transfers"):
            (self.path / name).mkdir(parents=True, exist_ok=True)
        replace_file(self.path / "config", _CONFIG.encode())
        self.write(b"", "tree")
        replace_file(self.path / "HEAD", b"ref: refs/heads/none\n")

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.create()
            with FileLock(self.path / "lock"):
                self._open()
                try:
                    yield
                finally:
                    self._close_reader()
        except (ConnectionError, TimeoutError):
            raise
        except OSError as error:
            raise ActpError(f"Could not keep the copy in step: {error}") from error

    def _open(self) -> None:
        self.state = self.load("state.json", State) or State(name=secrets.token_hex(8))
        (self.path / "index.lock").unlink(missing_ok=True)  # left by a crash
        if os.listdir(self.scratch):
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir(exist_ok=True)

    def load(self, name: str, kind: type[T]) -> T | None:
        try:
            value = json.loads((self.path / name).read_bytes())
            if isinstance(value, dict) and value.get("format", FORMAT) > FORMAT:
                raise ActpError(f"{self.path} was written by a newer actp. Upgrade this one.")
            return msgspec.convert(value, kind)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise ActpError(f"{self.path / name} is damaged: {error}") from None

    def dump(self, name: str, value: object) -> None:
        replace_file(self.path / name, to_json(value))

    def save(self) -> None:
        self.dump("state.json", self.state)

    @property
    def shallow(self) -> list[str]:
        """The commits whose parents are absent."""
        path = self.path / "shallow"
        return path.read_text().split() if path.exists() else []

    def update_shallow(self, candidates: Iterable[str]) -> None:
        held = self.present({*candidates, *self.shallow})
        cut = sorted(oid for oid in held if self._lacks_parent(oid))
        if not cut:
            (self.path / "shallow").unlink(missing_ok=True)
        elif cut != self.shallow:
            replace_file(self.path / "shallow", join(cut, "\n"))

    def _lacks_parent(self, commit: str) -> bool:
        header = self.read(commit, "commit").partition(b"\n\n")[0].split(b"\n")
        parents = {decode(line[7:47]) for line in header if line.startswith(b"parent ")}
        return parents != self.present(parents)

    def has_parents(self, commit: str) -> bool:
        return self.read(commit, "commit").startswith(b"parent ", len("tree \n") + 40)

    def holds(self, oid: str) -> bool:
        return (self.objects / oid[:2] / oid[2:]).exists() or bool(self.sizes([oid]))

    def present(self, oids: Iterable[str]) -> set[str]:
        return set(self.sizes(oids))

    def sizes(self, oids: Iterable[str]) -> dict[str, int]:
        """Of those that the store holds."""
        if not (feed := join(oids, "\n")):
            return {}
        lines = self.git.text("cat-file", "--batch-check", "--buffer", feed=feed).splitlines()
        return {words[0]: int(words[2]) for words in map(str.split, lines) if len(words) == 3}

    def read(self, oid: str, kind: str = "blob") -> bytes:
        self._reader = self._reader or self.git.start("cat-file", "--batch")
        assert self._reader.stdin and self._reader.stdout
        self._reader.stdin.write(f"{oid}\n".encode())
        self._reader.stdin.flush()
        header = decode(self._reader.stdout.readline()).split()
        # A file with CRLF line ends may be twice the size that was checked.
        if header[1:2] != [kind] or int(header[2]) > 2 * self.limits.file_bytes + (1 << 20):
            self._close_reader()
            raise ActpError(f"The {kind} {oid} is missing, damaged or too large.")
        data = self._reader.stdout.read(int(header[2]))
        self._reader.stdout.read(1)
        return data

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.kill()
            self._reader.communicate()
        self._reader = None

    def write(self, data: bytes, kind: str = "blob") -> str:
        oid = object_id(data, kind)
        path = self.objects / oid[:2] / oid[2:]
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            replace_file(path, zlib.compress(f"{kind} {len(data)}\0".encode() + data, 1))
        return oid

    def changes(self, old: str, new: str) -> list[Change]:
        """Submodules count as absent."""
        if old == new:
            return []
        fields = split(self.git.run("diff-tree", "-r", "-z", "--no-renames", old, new))
        changes = []
        for header, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old_oid, new_oid, _ = header[1:].split()
            change = Change(path, _entry(old_mode, old_oid), _entry(new_mode, new_oid))
            if change.old != change.new:
                changes.append(change)
        return changes

    def listing(self, tree: str) -> dict[str, Entry]:
        data = self.read(tree, "tree")
        entries = {}
        start = 0
        while start < len(data):
            end = data.index(b"\0", start)
            mode, _, name = decode(data[start:end]).partition(" ")
            start = end + 21
            entries[name] = Entry(mode, data[end + 1 : start].hex())
        return entries

    def find(self, tree: str, paths: Iterable[str]) -> dict[str, Entry]:
        """The entries at those of the paths that are no folders."""
        listings = {"": self.listing(tree)}

        def listing_of(folder: str) -> dict[str, Entry]:
            if folder not in listings:
                parent, _, name = folder.rpartition("/")
                entry = listing_of(parent).get(name)
                listings[folder] = self.listing(entry.oid) if entry and entry.mode == TREE else {}
            return listings[folder]

        found = {}
        for path in paths:
            folder, _, name = path.rpartition("/")
            if (entry := listing_of(folder).get(name)) and entry.mode != TREE:
                found[path] = entry
        return found

    def edit(self, tree: str | None, edits: Mapping[str, Entry | None]) -> str:
        """Returns the tree with these entries set or removed."""
        if tree and not edits:
            return tree
        entries = self.listing(tree) if tree else {}
        below: dict[str, dict[str, Entry | None]] = {}
        for path, entry in edits.items():
            name, _, rest = path.partition("/")
            if rest:
                below.setdefault(name, {})[rest] = entry
            elif entry:
                entries[name] = entry
            elif name in entries and entries[name].mode != TREE:
                del entries[name]
        for name, inner in below.items():
            old = entries.get(name)
            subtree = old.oid if old and old.mode == TREE else None
            oid = self.edit(subtree, inner)
            if oid != object_id(b"", "tree"):
                entries[name] = Entry(TREE, oid)
            elif subtree:
                del entries[name]
        return self.write(_tree_bytes(entries), "tree")

    def patch(self, old: str, new: str, stat: bool = False, path: str | None = None) -> bytes:
        form = ("--stat", "--summary") if stat else ("--patch", "--binary")
        only = [f":(literal){path}"] if path else []
        return self.git.run("diff-tree", "-r", "-M", *form, old, new, "--", *only)

    def count_lines(self, old: str, new: str) -> list[FileStat]:
        rows = split(self.git.run("diff-tree", "-r", "-z", "--numstat", old, new))
        return [
            FileStat(path, None, None) if added == "-" else FileStat(path, int(added), int(removed))
            for added, removed, path in (row.split("\t", 2) for row in rows)
        ]

    def is_ancestor(self, older: str, newer: str) -> bool:
        return older == newer or self.git.succeeds("merge-base", "--is-ancestor", older, newer)


def _entry(mode: str, oid: str) -> Entry | None:
    return None if mode in ("000000", SUBMODULE) else Entry(mode, oid)


def _tree_bytes(entries: dict[str, Entry]) -> bytes:
    def order(name: str) -> bytes:
        return encode(name + "/" if entries[name].mode == TREE else name)

    return b"".join(
        encode(f"{entries[name].mode} {name}\0") + bytes.fromhex(entries[name].oid)
        for name in sorted(entries, key=order)
    )
