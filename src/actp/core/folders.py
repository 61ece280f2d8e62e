"""Which folder on this machine a client means, and whether its token may use it.

The core never reads the disk, which may hang. A decision that needs a path's real form is made on
a guess and rolled back; the server looks the paths up, and the decision is made again.
"""

import os
from collections.abc import Mapping
from typing import NamedTuple

from actp.core.policy import Denied, Grant, is_inside
from actp.wire.folders import MAX_PATH_CHARACTERS, WORKSPACE_SCHEME, swap_prefix
from actp.wire.jsontext import text

SHOWN_PATH_CHARACTERS = 80  # of one that is too long


class Found(NamedTuple):
    real: str  # empty for a path that cannot be used
    is_folder: bool
    problem: str = ""  # why it is none, if there is more to say


class Lookups:
    """The paths that one decision asks about."""

    __slots__ = ("asked", "guessed", "known")

    def __init__(self, known: Mapping[str, Found]) -> None:
        self.known = known
        self.asked: list[str] = []
        self.guessed = False  # the decision does not count

    def find(self, path: str) -> Found:
        self.asked.append(path)
        if path in self.known:
            return self.known[path]
        self.guessed = True
        return Found(os.path.normpath(path), is_folder=True)


class _NotAllowed(Exception):
    pass


def resolve(grant: Grant, lookups: Lookups, given: object, *, extra: bool = False) -> str:
    """The real path for a client's `cwd`, or with `extra` for an additional directory.

    Raises Denied.
    """
    try:
        return _resolve(grant, lookups, given, fallback=grant.token.cwd_fallback and not extra)
    except _NotAllowed as reason:
        if isinstance(given, str) and len(given) > MAX_PATH_CHARACTERS:
            given = given[:SHOWN_PATH_CHARACTERS] + "..."
        what = "additional directory" if extra else "cwd"
        key = "additionalDirectories" if extra else "cwd"
        names = ", ".join(WORKSPACE_SCHEME + name for name in grant.workspaces) or "none"
        message = (
            f"{what} not allowed: {given} ({reason}). This token's folders: {names}. "
            "Choose one with --cwd actp://NAME, or map yours with --map FOLDER=actp://NAME."
        )
        raise Denied("cwd_rejected", message, **{key: given}) from None


def _resolve(grant: Grant, lookups: Lookups, given: object, *, fallback: bool) -> str:
    if not isinstance(given, str) or text(given) != given:
        raise _NotAllowed("it is not a path")
    if len(given) > MAX_PATH_CHARACTERS:
        raise _NotAllowed(f"a path may have {MAX_PATH_CHARACTERS:,} characters")
    if given.startswith(WORKSPACE_SCHEME):
        found = _in_workspace(grant, lookups, given)
    elif os.path.isabs(given) and grant.covers(lookups.find(given).real):
        found = lookups.find(given)
    elif mapped := _mapped(grant, given, fallback=fallback):
        found = _in_workspace(grant, lookups, mapped)
    else:
        raise _NotAllowed(f"it is not in a workspace on {grant.rules.host}")
    if not found.is_folder:
        raise _NotAllowed(found.problem or f"{grant.rules.host} has no such folder")
    return found.real


def _in_workspace(grant: Grant, lookups: Lookups, url: str) -> Found:
    name, _, rest = url.removeprefix(WORKSPACE_SCHEME).partition("/")
    if name not in grant.workspaces:
        raise _NotAllowed(f"this token has no workspace named {name}")
    workspace = grant.workspaces[name]
    found = lookups.find(os.path.join(workspace, rest.lstrip("/")))
    if not is_inside(found.real, workspace):
        raise _NotAllowed("it leads out of the workspace")
    return found


def _mapped(grant: Grant, given: str, *, fallback: bool) -> str:
    """The workspace URL that the token's `map` or its default workspace gives a client's folder."""
    maps = {
        prefix: WORKSPACE_SCHEME + name.removeprefix(WORKSPACE_SCHEME)
        for prefix, name in grant.token.map.items()
    }
    if grant.token.own_copy:  # a workspace's own path leads to the copy
        for space in grant.token.granted(grant.rules.server):
            for path in filter(None, (space.path, grant.rules.real_paths.get(space.name))):
                maps.setdefault(path, WORKSPACE_SCHEME + space.name)
    default = grant.token.default_workspace if fallback else ""
    return swap_prefix(given, maps) or (WORKSPACE_SCHEME + default if default else "")


def may_see_outside(grant: Grant, lookups: Lookups, cwd: str) -> bool:
    """Whether the token may see a session in `cwd` that was not started through actp."""
    if grant.token.sandboxed or not os.path.isabs(cwd):
        return False
    return grant.covers(lookups.find(cwd).real)
