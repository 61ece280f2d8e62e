"""Race-free use of paths in which a sandboxed agent can plant symbolic links. Linux only."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from actp.system.exact_path import inside as inside
from actp.system.exact_path import open_exactly

READ_BYTES = 1 << 20  # of a login or a settings file; an agent can leave one of any size

Untrusted = Callable[[str], bool]  # whether a sandboxed agent may have made this real path


def links_to(path: str) -> Iterator[str]:
    """Each symbolic link on the way to `path`, which exists."""
    reached = os.sep
    for part in path.split(os.sep):
        candidate = os.path.join(reached, part)
        if part and os.path.islink(candidate):
            yield candidate
            yield from links_to(os.path.join(reached, os.readlink(candidate)))
            reached = os.path.realpath(candidate)
        else:
            reached = os.path.normpath(candidate)


def resolve(path: str, untrusted: Untrusted) -> str:
    """Like os.path.realpath, but leaves a link that an agent may have made. Open with `exactly`."""
    reached = os.sep
    for part in path.split(os.sep):
        candidate = os.path.normpath(os.path.join(reached, part))
        if not untrusted(candidate) and os.path.islink(candidate) and os.path.exists(candidate):
            candidate = resolve(os.path.join(reached, os.readlink(candidate)), untrusted)
        reached = candidate
    return reached


@contextmanager
def exactly(path: str) -> Iterator[str]:
    """A name for `path` that nobody can redirect. Raises OSError if a link is on the way."""
    descriptor = open_exactly(path)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def read_exactly(path: str, limit: int = READ_BYTES) -> bytes | None:
    """The start of a plain file with no link on the way to it, or None. Never waits for a pipe."""
    try:
        with exactly(path) as name:
            if not os.path.isfile(name):
                return None
            with open(name, "rb") as file:
                return file.read(min(limit, os.path.getsize(name)))
    except OSError:
        return None
