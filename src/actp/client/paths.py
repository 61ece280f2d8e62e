"""--cwd and --map, as people write them."""

import os
from collections.abc import Sequence

from actp.errors import ActpError
from actp.wire.folders import is_windows
from actp.wire.translation import Translation


class Paths(Translation):
    """Raises ActpError for a malformed map."""

    def __init__(self, cwd: str | None = None, maps: Sequence[str] = ()) -> None:
        super().__init__(cwd, dict(map(parse_map, maps)))


def parse_map(entry: str) -> tuple[str, str]:
    """This machine's folder, as a full path, and the server's."""
    source, _, target = entry.rpartition("=")
    if not (source and target):
        raise ActpError(f"--map {entry}: write it like --map /local/app=actp://app")
    if not (source.startswith("/") or is_windows(source)):
        source = os.path.abspath(os.path.expanduser(source))  # an editor runs us with no shell
    return source, target
