"""The saved remotes as JSON, with the state of the files that they came from. It holds no token.

Importing a YAML parser would use up the bridge's whole start. The bridge reads this before it
dials, so it does without msgspec too.
"""

import json

from actp import __version__
from actp.config.home import in_home, settings_path, stamp
from actp.errors import ActpError

Entries = dict[str, dict[str, object]]  # each remote's fields, by its name


def read(config: str | None) -> Entries | None:
    """None if the cache is missing, damaged or stale."""
    try:
        with open(_path(), "rb") as file:
            cache = json.load(file)
        if cache["version"] == __version__ and _is_current(dict(cache["stamps"]), config):
            return {name: dict(fields) for name, fields in dict(cache["remotes"]).items()}
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def write(stamps: dict[str, list[int]], remotes: Entries) -> None:
    """`stamps` are by path, with the settings file first."""
    from actp.config.writing import write_private

    cache = {"version": __version__, "stamps": stamps, "remotes": remotes}
    try:  # noqa: SIM105 (contextlib is not on the bridge's start path)
        write_private(_path(), json.dumps(cache).encode())
    except ActpError:
        pass  # A read-only home makes the start slower, and nothing else.


def url_of(name: str, config: str | None) -> str:
    """Empty unless the cache has that remote."""
    return str((read(config) or {}).get(name, {}).get("url", ""))


def _is_current(stamps: dict[str, list[int]], config: str | None) -> bool:
    if next(iter(stamps), "") != settings_path(config):
        return False
    if config and not stamps[settings_path(config)]:
        return False  # Only the default file may be missing.
    return all(stamp(path) == cached for path, cached in stamps.items())


def _path() -> str:
    return in_home("cache", "remotes.json")
