"""Using paths in which a sandboxed agent may put links, even while we look. Linux only."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from actp.system.confine import open_exactly

READ_BYTES = 1 << 20  # of a login or a settings file; an agent can leave one of any size

Doubtful = Callable[[str], bool]  # whether a sandboxed agent may have made this real path


def inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def links_to(path: str) -> Iterator[str]:
    """Each symbolic link on the way to `path`, which exists."""
    reached = os.sep
    for part in path.split(os.sep):
        step = os.path.join(reached, part)
        if part and os.path.islink(step):
            yield step
            yield from links_to(os.path.join(reached, os.readlink(step)))
        reached = os.path.realpath(step)


def resolve(path: str, doubtful: Doubtful) -> str:
    """Like os.path.realpath, but a doubtful link is not followed. Use the result `exactly`."""
    reached = os.sep
    for part in path.split(os.sep):
        step = os.path.normpath(os.path.join(reached, part))
        if not doubtful(step) and os.path.islink(step) and os.path.exists(step):
            step = resolve(os.path.join(reached, os.readlink(step)), doubtful)
        reached = step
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
