"""Find a saved remote quickly.

Importing a YAML parser would use up the bridge's whole start, so the parsed entries are cached as
JSON, with the state of the files that they came from. The cache holds no token.
"""

import msgspec

from actp import __version__
from actp.config.home import in_home, settings_path, stamp
from actp.config.saved_remote import SavedRemote
from actp.errors import ActpError

__all__ = ["SavedRemote", "find_remote", "saved_remotes"]


class _Cache(msgspec.Struct):
    version: str
    stamps: dict[str, list[int]]
    remotes: dict[str, SavedRemote]


def find_remote(name: str, config: str | None = None) -> SavedRemote | None:
    """Raises ActpError if the settings or the remotes file has a mistake."""
    return saved_remotes(config).get(name)


def saved_remotes(config: str | None = None) -> dict[str, SavedRemote]:
    """By name. Raises as `find_remote` does."""
    return (_read_cache(config) or _refresh_cache(config)).remotes


def _cache_path() -> str:
    return in_home("cache", "remotes.json")


def _read_cache(config: str | None) -> _Cache | None:
    try:
        with open(_cache_path(), "rb") as file:
            cache = msgspec.json.decode(file.read(), type=_Cache)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    cached_settings_path = next(iter(cache.stamps), "")
    if cache.version != __version__ or cached_settings_path != settings_path(config):
        return None
    if config and not cache.stamps[settings_path(config)]:
        return None  # Only the default file may be missing.
    is_current = all(stamp(path) == cached for path, cached in cache.stamps.items())
    return cache if is_current else None


def _refresh_cache(config: str | None) -> _Cache:
    from actp.config.remote_store import load_remotes
    from actp.config.settings import load_settings
    from actp.config.writing import write_private

    # Each file is stamped before it is read, so a change in between makes the cache stale.
    stamps = {settings_path(config): stamp(settings_path(config))}
    settings = load_settings(config)
    stamps[settings.remotes_file] = stamp(settings.remotes_file)
    cache = _Cache(__version__, stamps, load_remotes(settings))
    if any(stamps.values()):
        try:  # noqa: SIM105 (contextlib is not on the bridge's start path)
            write_private(_cache_path(), msgspec.json.encode(cache))
        except ActpError:
            pass  # A read-only home makes the start slower, and nothing else.
    return cache
