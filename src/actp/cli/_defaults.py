"""The flags that a remote has saved, for a command that was not given them. It needs no click."""

from collections.abc import Collection

from actp.config.remotes import find_remote
from actp.config.saved_remote import EVERY_AGENT

Flags = dict[str, list[str]]  # each name's values; a switch has one empty value

# These are about one prompt, or say how to reach the server, so they cannot be saved.
NEVER_SAVED = (
    *("prompt", "json", "session", "continue", "title", "file", "login"),
    *("config", "token-env", "token-file", "insecure", "no-defaults"),
)
# One flag of a group replaces every saved flag of that group.
_RIVALS = (("yes", "no"), ("cwd", "here"), ("map", "here"))


def saved_flags(server: str, agent: str, config: str | None, given: Collection[str]) -> Flags:
    """The saved flags that none of the `given` ones replaces. An agent's own come first."""
    if "no-defaults" in given or "://" in server:
        return {}
    remote = find_remote(server, config)
    if remote is None:
        return {}
    flags: Flags = {}
    for key in (agent, EVERY_AGENT):
        taken = _replaced_by({*given, *flags})
        for word in remote.defaults.get(key, ()):
            name, _, value = word.removeprefix("--").partition("=")
            if name not in taken and name not in NEVER_SAVED:
                flags.setdefault(name, []).append(value)
    return flags


def _replaced_by(names: set[str]) -> set[str]:
    replaced = names.union(*(group for group in _RIVALS if names.intersection(group)))
    if "session" in names:
        replaced.add("cwd")  # a session keeps its folder
    return replaced


def as_words(flags: Flags) -> list[str]:
    """As a remote stores them."""
    return [
        f"--{name}={value}" if value else f"--{name}"
        for name, values in flags.items()
        for value in values
    ]
