"""A private Git directory: its objects, its state and its lock.

It holds only what may be sent to the other side. So a peer that names an object, in a tree or as
the base of a delta, can reach nothing else.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, TypeVar

import msgspec
from filelock import FileLock

from actp.checkout.git import NOWHERE, Git, decode, encode, join, split
from actp.checkout.records import (
    EMPTY_TREE,
    EXECUTABLE,
    FILE,
    FORMAT,
    LINK,
    SUBMODULE,
    TREE,
    Change,
    Entry,
    FileStat,
    Limits,
    State,
)
from actp.config.sharing import when_free
from actp.errors import ActpError

T = TypeVar("T")

KEPT_FOLDERS = 20
DEEPEST_PREFIX = 8000  # characters
_ROW = re.compile(rb"\d{5,6} [^\0]{0,4096}\0.{20}", re.DOTALL)
_LOOSE_HEADER = re.compile(rb"(blob|tree|commit) \d+\0")
_MODES = (FILE, EXECUTABLE, LINK, SUBMODULE, TREE)
_OLD_MODES = {"040000": TREE, "100664": FILE}
_CONFIG = f"""[core]
repositoryformatversion = 0
bare = false
fileMode = {sys.platform != "win32"}
symlinks = {sys.platform != "win32"}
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
        when_free(os.replace, temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def object_id(data: bytes, kind: str = "blob") -> str:
    digest = hashlib.sha1(f"{kind} {len(data)}\0".encode(), usedforsecurity=False)
    digest.update(data)
    return digest.hexdigest()


def read_loose(file: IO[bytes], most: int) -> tuple[str, bytes] | None:
    """A loose object's kind and content. None if it is damaged, or has more than `most` bytes."""
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(file.read(min(os.fstat(file.fileno()).st_size, most)), most)
    except zlib.error:
        return None
    if not inflater.eof or not (header := _LOOSE_HEADER.match(data)):
        return None
    return header[1].decode(), data[header.end() :]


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
            GIT_CONFIG_GLOBAL=NOWHERE,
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
                    self.close_reader()
        except (ConnectionError, TimeoutError):
            raise
        except OSError as error:
            raise ActpError(f"Could not keep the copy in step: {error}") from error

    def _open(self) -> None:
        self.state = self.load("state.json", State) or State(name=secrets.token_hex(8))
        (self.path / "index.lock").unlink(missing_ok=True)  # left by a crash
        if any(self.scratch.glob("*")):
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
            raise ActpError(
                f"{self.path / name} is damaged: {error}. Move its folder away, and try again."
            ) from None

    def dump(self, name: str, value: object) -> None:
        replace_file(self.path / name, to_json(value))

    def save(self) -> None:
        self.dump("state.json", self.state)

    def keep_folder(self, path: str) -> None:
        """Records that this folder must stay when its last file goes."""
        self.state.entered = list(dict.fromkeys([path, *self.state.entered]))[:KEPT_FOLDERS]
        self.save()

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

    def tree_of(self, commit: str | None) -> str:
        if not commit:
            return EMPTY_TREE
        if not (found := re.match(rb"tree ([0-9a-f]{40})\n", self.read(commit, "commit"))):
            raise ActpError(f"The commit {commit} is damaged.")
        return found[1].decode()

    def has_parents(self, commit: str) -> bool:
        return self.read(commit, "commit").startswith(b"parent ", len("tree \n") + 40)

    def holds(self, oid: str) -> bool:
        return self._loose(oid).exists() or bool(self.sizes([oid]))

    def present(self, oids: Iterable[str]) -> set[str]:
        return set(self.sizes(oids))

    def sizes(self, oids: Iterable[str]) -> dict[str, int]:
        """The sizes of those objects that the store holds."""
        if not (feed := join(oids, "\n")):
            return {}
        lines = self.git.text("cat-file", "--batch-check", "--buffer", feed=feed).splitlines()
        return {words[0]: int(words[2]) for words in map(str.split, lines) if len(words) == 3}

    def read(self, oid: str, kind: str = "blob") -> bytes:
        """What has changed lately is loose, so most prompts need no Git to read it."""
        with suppress(FileNotFoundError), self._loose(oid).open("rb") as file:
            if (found := read_loose(file, self.limits.file_bytes)) and found[0] == kind:
                return found[1]
        return self._read_with_git(oid, kind)

    def _loose(self, oid: str) -> Path:
        return self.objects / oid[:2] / oid[2:]

    def _read_with_git(self, oid: str, kind: str) -> bytes:
        self._reader = self._reader or self.git.start("cat-file", "--batch")
        assert self._reader.stdin and self._reader.stdout
        self._reader.stdin.write(f"{oid}\n".encode())
        self._reader.stdin.flush()
        header = decode(self._reader.stdout.readline()).split()
        # A file with CRLF line ends may be twice the size that was checked.
        if header[1:2] != [kind] or int(header[2]) > 2 * self.limits.file_bytes + (1 << 20):
            self.close_reader()
            raise ActpError(f"The {kind} {oid} is missing, damaged or too large.")
        data = self._reader.stdout.read(int(header[2]))
        self._reader.stdout.read(1)
        return data

    def close_reader(self) -> None:
        if self._reader:
            self._reader.kill()
            self._reader.communicate()
        self._reader = None

    def write(self, data: bytes, kind: str = "blob") -> str:
        oid = object_id(data, kind)
        path = self._loose(oid)
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            replace_file(path, zlib.compress(f"{kind} {len(data)}\0".encode() + data, 1))
        return oid

    def differences(self, old: str, new: str) -> Iterator[Change]:
        """Of files and of folders. A few small trees can name billions of files, and Git's own
        diff would hold them all, so this one stops at the limit."""
        allowance = 3 * self.limits.files + 1000
        pending = [("", old, new)]
        while pending:
            prefix, old, new = pending.pop()
            olds = self._rows(old)
            news = self._rows(new)
            removed = _entries(olds - news)
            added = _entries(news - olds)
            names = removed.keys() | added.keys()
            allowance -= len(names) + (len(olds) + len(news) + len(prefix)) // 100
            if allowance < 0 or len(prefix) > DEEPEST_PREFIX:
                raise ActpError(f"A change has too many files. The limit is {self.limits.files:,}.")
            for name in names:
                change = Change(prefix + name, removed.get(name), added.get(name))
                yield change
                below = (_subtree(change.old), _subtree(change.new))
                if below[0] != below[1]:
                    pending.append((f"{change.path}/", *below))

    def changes(self, old: str, new: str) -> list[Change]:
        """The files that differ between two trees, sorted by path. Submodules count as absent."""
        found = self.differences(old, new) if old != new else []
        changes = (Change(each.path, _file(each.old), _file(each.new)) for each in found)
        return sorted((c for c in changes if c.old != c.new), key=lambda change: change.path)

    def _rows(self, tree: str) -> set[bytes]:
        return set() if tree == EMPTY_TREE else set(_ROW.findall(self.read(tree, "tree")))

    def listing(self, tree: str) -> dict[str, Entry]:
        return _entries(self._rows(tree))

    def browse(self, tree: str) -> Callable[[str], dict[str, Entry]]:
        """Returns a function that lists the tree's folders, reading each once."""

        @cache
        def listing_of(folder: str) -> dict[str, Entry]:
            if not folder:
                return self.listing(tree)
            parent, _, name = folder.rpartition("/")
            return self.listing(_subtree(listing_of(parent).get(name)))

        return listing_of

    def find(self, tree: str, paths: Iterable[str]) -> dict[str, Entry]:
        """The entries at those of the paths that are no folders."""
        listing_of = self.browse(tree)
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
            if oid != EMPTY_TREE:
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


def _entries(rows: Iterable[bytes]) -> dict[str, Entry]:
    entries = {}
    for row in rows:
        mode, _, name = decode(row[:-21]).partition(" ")
        mode = _OLD_MODES.get(mode, mode)
        if mode not in _MODES or not name or "/" in name or name in entries:
            raise ActpError("The other side sent a tree that is not valid. Nothing changed.")
        entries[name] = Entry(mode, row[-20:].hex())
    return entries


def _subtree(entry: Entry | None) -> str:
    return entry.oid if entry and entry.mode == TREE else EMPTY_TREE


def _file(entry: Entry | None) -> Entry | None:
    return entry if entry and entry.mode not in (TREE, SUBMODULE) else None


def _tree_bytes(entries: dict[str, Entry]) -> bytes:
    def order(name: str) -> bytes:
        return encode(name + "/" if entries[name].mode == TREE else name)

    return b"".join(
        encode(f"{entries[name].mode} {name}\0") + bytes.fromhex(entries[name].oid)
        for name in sorted(entries, key=order)
    )
