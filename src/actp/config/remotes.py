"""Find a saved remote quickly, by way of `remote_cache`."""

import msgspec

from actp.config import remote_cache
from actp.config.home import settings_path, stamp
from actp.config.saved_remote import SavedRemote

__all__ = ["SavedRemote", "find_remote", "saved_remotes"]


def find_remote(name: str, config: str | None = None) -> SavedRemote | None:
    """Raises ActpError if the settings or the remotes file has a mistake."""
    return saved_remotes(config).get(name)


def saved_remotes(config: str | None = None) -> dict[str, SavedRemote]:
    """By name. Raises as `find_remote` does."""
    try:
        return msgspec.convert(remote_cache.read(config), dict[str, SavedRemote])
    except msgspec.ValidationError:  # also for no cache at all
        return _refresh_cache(config)


def _refresh_cache(config: str | None) -> dict[str, SavedRemote]:
    from actp.config.remote_store import load_remotes
    from actp.config.settings import load_settings

    # Each file is stamped before it is read, so a change in between makes the cache stale.
    stamps = {settings_path(config): stamp(settings_path(config))}
    settings = load_settings(config)
    stamps[settings.remotes_file] = stamp(settings.remotes_file)
    remotes = load_remotes(settings)
    if any(stamps.values()):
        remote_cache.write(stamps, msgspec.to_builtins(remotes))
    return remotes
