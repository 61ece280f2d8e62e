"""Lists the objects that another store lacks, packs them, and takes packs in."""

import copy
import os
import secrets
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from actp.checkout.git import Git, decode, join, split
from actp.checkout.records import EMPTY_TREE, MOST_PARTS, SUBMODULE
from actp.checkout.store import Store
from actp.system.threads import in_thread

T = TypeVar("T")
U = TypeVar("U")

UNPACK_OBJECTS = 100  # a pack of fewer is kept as loose objects
SEARCH_OBJECTS = 5000  # for more, the search for new deltas takes longer than it saves
COPY_BYTES = 1 << 20
REPACK_PACKS = 40
REPACK_LOOSE = 30  # in one of the 256 folders


class PackBuilder:
    """Objects to pack, from the store or from what `source` sees.

    `partial` allows for files that a partial clone never fetched.
    """

    def __init__(self, store: Store, partial: bool = False, source: Git | None = None) -> None:
        self._store = store
        self._git = source or store.git
        self._partial = partial
        self._objects: dict[str, str] = {}  # with paths, by which Git finds a delta's base
        self._bases: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._objects)

    def add_object(self, oid: str) -> None:
        self._objects.setdefault(oid, "")

    def add_tree(self, tree: str, held: str | None) -> None:
        """`held` is a tree that the other store has, or gets with this pack."""
        if tree == held:
            return
        if held and held not in self._objects:
            self._bases.append(held)
        self._objects[tree] = ""
        if held and self._git is self._store.git:
            for change in self._store.differences(held, tree):
                if change.new and change.new.mode != SUBMODULE:
                    self._objects[change.new.oid] = _hint(change.path)
            return
        fields = split(self._git.run("diff-tree", "-r", "-t", "-z", held or EMPTY_TREE, tree))
        for header, path in zip(fields[::2], fields[1::2], strict=True):
            _, mode, _, oid, _ = header.split()
            if mode not in ("000000", SUBMODULE):
                self._objects[oid] = _hint(path)

    def add_commits(self, commits: Iterable[str], held: Iterable[str | None], *limit: str) -> None:
        """`held` names commits and trees."""
        feed = join([*commits, *(f"^{oid}" for oid in held if oid)], "\n")
        missing = ["--missing=allow-any"] if self._partial else []
        listed = self._git.text("rev-list", "--objects", *missing, *limit, "--stdin", feed=feed)
        for line in filter(None, listed.split("\n")):
            self._objects.setdefault(line[:40], _hint(line[41:]))

    def split(self, most: int = MOST_PARTS) -> list["PackBuilder"]:
        """Divides the objects among builders, since Git packs and checks a pack on one processor.

        Not for history, whose deltas would lose their bases.
        """
        objects = list(self._objects.items())
        count = min(len(objects) // SEARCH_OBJECTS, most) or 1
        parts = [copy.copy(self) for _ in range(count)]
        for number, part in enumerate(parts):
            start, end = (len(objects) * n // count for n in (number, number + 1))
            part._objects = dict(objects[start:end])
        return parts

    def take_whole_packs(self) -> list[Path]:
        """The store's large packs that hold only listed objects, which are then no longer listed.

        A first copy has just made such packs, and they can be sent as they are.
        """
        if len(self._objects) < SEARCH_OBJECTS:
            return []
        taken: list[Path] = []
        for index in self._store.objects.glob("pack/pack-*.idx"):
            pack = index.with_suffix(".pack")
            if not pack.exists():
                continue
            with pack.open("rb") as file:
                if not SEARCH_OBJECTS <= _count_objects(file) <= len(self._objects):
                    continue
            with index.open("rb") as file:
                oids = set(decode(self._git.run("show-index", feed=file)).split()[1::3])
            if oids <= self._objects.keys() and len(taken) < MOST_PARTS:
                taken.append(pack)
                self._objects = {o: path for o, path in self._objects.items() if o not in oids}
        return taken

    def write(self, file: IO[bytes]) -> None:
        """As a thin pack."""
        feed = join((f"-{oid}" for oid in self._bases), "\n") + self._list()
        self._git.run("pack-objects", "--stdout", *self._options(), feed=feed, into=file)

    def keep(self) -> str:
        """Copies the objects from the source into the store. Returns their pack's hash."""
        if not self:
            return ""
        prefix = str(self._store.objects / "pack" / "pack")
        return self._git.text("pack-objects", *self._options(), prefix, feed=self._list())

    def keep_in_parts(self) -> None:
        _in_parallel(PackBuilder.keep, self.split())

    def _options(self) -> list[str]:
        window = ["--window=0"] if len(self._objects) >= SEARCH_OBJECTS else []
        return ["-q", "--delta-base-offset", *window]

    def _list(self) -> bytes:
        if self._partial:
            found = self._git.text("cat-file", "--batch-check", feed=join(self._objects, "\n"))
            for line in found.splitlines():
                if line.endswith(" missing"):
                    del self._objects[line[:40]]
        return join((f"{oid} {path}" for oid, path in self._objects.items()), "\n")


def new_commits(
    git: Git, commit: str, known: Iterable[str], most: int
) -> tuple[set[str], set[str]]:
    """Returns the commits since the `known` ones, and the older commits that those build on."""
    options = ("--boundary", f"--max-count={most}")
    lines = git.text("rev-list", *options, commit, "--not", *known).split()
    new = {line for line in lines if line[0] != "-"}
    boundary = {line[1:] for line in lines if line[0] == "-"} if new else {commit}
    return new, boundary


def _hint(path: str) -> str:
    return path[-500:].replace("\n", " ")


def spool(store: Store, builder: PackBuilder) -> Path | None:
    if not builder:
        return None
    path = store.scratch / secrets.token_hex(8)
    with path.open("wb") as file:
        builder.write(file)
    return path


def spool_in_parts(store: Store, builder: PackBuilder) -> tuple[Path | None, list[int]]:
    """One file of packs, and the sizes of all but the first."""
    whole_packs = builder.take_whole_packs()
    builders = builder.split(MOST_PARTS - len(whole_packs))
    first, *rest = _in_parallel(partial(spool, store), builders)
    if whole_packs and not first:
        first = store.scratch / secrets.token_hex(8)
        shutil.copyfile(whole_packs.pop(), first)
    sizes = []
    for path in filter(None, [*rest, *whole_packs]):
        assert first
        with first.open("ab") as whole, path.open("rb") as part:
            shutil.copyfileobj(part, whole, COPY_BYTES)
            sizes.append(part.tell())
    return first, sizes


def import_parts(store: Store, path: Path, sizes: list[int]) -> None:
    """Imports the packs in a file that `spool_in_parts` made, and deletes that file."""

    def import_file(part: Path) -> None:
        with part.open("rb") as file:
            import_pack(store, file)

    parts = [path.replace(store.scratch / "parts")]
    with parts[0].open("r+b") as whole:
        for size in reversed(sizes):
            start = whole.seek(max(whole.seek(0, os.SEEK_END) - size, 0))
            parts.append(store.scratch / f"part-{len(parts)}")
            with parts[-1].open("wb") as part:
                shutil.copyfileobj(whole, part, COPY_BYTES)
            whole.truncate(start)
    try:
        _in_parallel(import_file, parts)
    finally:
        for each in parts:
            each.unlink()


def _in_parallel(work: Callable[[T], U], items: list[T]) -> list[U]:
    """Runs `work` on each item, a thread for each. Raises only when all have ended."""
    if len(items) == 1:
        return [work(items[0])]
    futures = [in_thread(partial(work, item)) for item in items]
    wait(futures)
    return [future.result() for future in futures]


def _count_objects(pack: IO[bytes]) -> int:
    header = os.read(pack.fileno(), 12)
    os.lseek(pack.fileno(), 0, os.SEEK_SET)
    return int.from_bytes(header[8:], "big")


def import_pack(store: Store, file: IO[bytes]) -> None:
    """Stores a pack's objects. Git names each by its content, so a pack cannot forge one."""
    if _count_objects(file) < UNPACK_OBJECTS:
        store.git.run("unpack-objects", "-q", feed=file)
    else:
        store.git.run("index-pack", "--stdin", "--fix-thin", feed=file)


def repack_if_due(store: Store) -> None:
    """Removes what crashes have left, and joins small packs. No object is dropped."""
    packs = list((store.objects / "pack").iterdir())
    for path in packs:
        if path.name.startswith(("tmp_", ".tmp-")):
            path.unlink(missing_ok=True)
    sample = store.objects / "17"
    loose = len(os.listdir(sample)) if sample.exists() else 0
    if sum(path.suffix == ".pack" for path in packs) > REPACK_PACKS or loose > REPACK_LOOSE:
        store.git.succeeds("repack", "-q", "-d", "-n", "--geometric=2")
