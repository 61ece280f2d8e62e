"""Drops the objects that nothing needs, so that a store levels off.

Real commits always stay, with all that they reach. Of the rest, which are old snapshots, those stay
that any of the store's records names.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from actp.checkout import snapshot
from actp.checkout.git import GitFailed, decode, join
from actp.checkout.packs import PackBuilder
from actp.checkout.records import EMPTY_TREE
from actp.checkout.store import Store

CHECK_CALLS = 25  # between two measurements of a store
GROWTH = 1.5  # so the work is in proportion to what has arrived
SPARE_BYTES = 2 << 20
_RECORDS = ("*.json", "marks/*", "pushes", "HEAD")


def names_in(data: bytes) -> list[str]:
    return re.findall(r"[0-9a-f]{40}", decode(data))


def is_due(store: Store) -> bool:
    """Whether the store has grown enough to be pruned. Measures only every CHECK_CALLS calls."""
    state = store.state
    state.unmeasured_calls += 1
    due = False
    if not state.pruned_bytes:
        state.pruned_bytes = _size(store)
    elif state.unmeasured_calls >= CHECK_CALLS:
        state.unmeasured_calls = 0
        due = _size(store) > GROWTH * state.pruned_bytes + SPARE_BYTES
    store.save()
    return due


def prune(store: Store, borrowed: Callable[[], Iterable[str]] = list) -> None:
    """`borrowed` names what another Git uses. If that or anything else fails, all objects stay."""
    with suppress(GitFailed, OSError):
        stamps = _stamps(store)
        roots = {*borrowed(), *_named(store), EMPTY_TREE}
        old_files = set(_stamps(store))
        builder = PackBuilder(store)
        for oid in _reachable(store, roots):
            builder.add_object(oid)
        new_pack = builder.keep()
        store.close_reader()  # Windows removes no open file
        # A Git that is about to rely on an object that it finds here touches the object's file.
        if stamps.items() <= _stamps(store).items():
            for path in sorted(old_files):  # a pack's index goes before the pack
                if new_pack not in path.name:
                    path.unlink()
    store.state.pruned_bytes = _size(store)
    store.save()


def _size(store: Store) -> int:
    counts = store.git.text("count-objects", "-v")
    return sum(map(int, re.findall(r"^size(?:-pack)?: (\d+)", counts, re.MULTILINE))) << 10


def _stamps(store: Store) -> dict[Path, int]:
    files = [*store.objects.glob("??/*"), *store.objects.glob("pack/pack-*")]
    return {path: path.stat().st_mtime_ns for path in files}


def _named(store: Store) -> list[str]:
    files = [path for pattern in _RECORDS for path in store.path.glob(pattern)]
    texts = [store.git.run("ls-files", "--stage"), *(path.read_bytes() for path in files)]
    return [oid for text in texts for oid in names_in(text)]


def _reachable(store: Store, roots: set[str]) -> list[str]:
    listed = store.git.text("cat-file", "--batch-all-objects", "--batch-check", "--unordered")
    kept = [
        oid
        for oid, kind, size in map(str.split, listed.splitlines())
        if oid in roots or (kind == "commit" and not snapshot.is_ours(store, oid, int(size)))
    ]
    options = ("--objects", "--no-object-names", "--no-walk", "--missing=allow-any", "--stdin")
    return store.git.text("rev-list", *options, feed=join(kept, "\n")).split()
