"""--cwd and --map, as people write them."""

import os
from collections.abc import Mapping, Sequence

from actp.errors import ActpError
from actp.wire.folders import is_windows
from actp.wire.translation import Translation


class Paths(Translation):
    """Raises ActpError for a malformed map."""

    def __init__(
        self, cwd: str | None = None, maps: Sequence[str] | Mapping[str, str] = ()
    ) -> None:
        pairs = maps.items() if isinstance(maps, Mapping) else map(parse_map, maps)
        super().__init__(cwd, {_full(str(source)): str(target) for source, target in pairs})


def parse_map(entry: str) -> tuple[str, str]:
    """This machine's folder, as a full path, and the server's."""
    source, _, target = entry.rpartition("=")
    if not (source and target):
        raise ActpError(f"--map {entry}: write it like --map /local/app=actp://app")
    return _full(source), target


def _full(folder: str) -> str:
    if folder.startswith("/") or is_windows(folder):
        return folder
    return os.path.abspath(os.path.expanduser(folder))  # an editor runs us with no shell
