"""--cwd and --map, as people write them."""

from collections.abc import Mapping, Sequence

from actp.config.home import absolute
from actp.errors import ActpError
from actp.wire.folders import WORKSPACE_SCHEME, is_windows
from actp.wire.translation import Translation


class Paths(Translation):
    """Raises ActpError for a malformed map."""

    def __init__(
        self, cwd: str | None = None, maps: Sequence[str] | Mapping[str, str] = ()
    ) -> None:
        super().__init__(cwd, read_maps(maps))


def read_maps(maps: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    pairs = maps.items() if isinstance(maps, Mapping) else map(parse_map, maps)
    return {_made_absolute(str(source)): str(target) for source, target in pairs}


def parse_map(entry: str) -> tuple[str, str]:
    """This machine's folder, as a full path, and the server's.

    Either may hold a `=`, so the cut is before the first `actp://`, else the first full path.
    """
    cuts = [(entry[:at], entry[at + 1 :]) for at in range(1, len(entry) - 1) if entry[at] == "="]
    if not cuts:
        raise ActpError(f"--map {entry}: write it like --map /local/app=actp://app")
    source, target = max(cuts, key=_rank)
    return _made_absolute(source), target


def _rank(cut: tuple[str, str]) -> tuple[bool, bool]:
    _, target = cut
    return target.startswith(WORKSPACE_SCHEME), _is_absolute(target)


def _is_absolute(folder: str) -> bool:
    return folder.startswith("/") or is_windows(folder)


def _made_absolute(folder: str) -> str:
    return folder if _is_absolute(folder) else absolute(folder)  # an editor runs us with no shell
