"""Finds the sessions that work in the folder that `--cwd` or `--map` names."""

import os
from collections.abc import Mapping, Sequence

from actp.acp.client import Agent
from actp.client.paths import read_maps
from actp.client.sessions import Session
from actp.client.text import one_line
from actp.config.home import absolute
from actp.errors import ActpError
from actp.wire.folders import WORKSPACE_SCHEME, swap_prefix


def mapped_folder(local: str | None, maps: Sequence[str] | Mapping[str, str]) -> str | None:
    """The server's name for a folder of this machine, by default the current one, if it has one."""
    if not maps or (local and local.startswith(WORKSPACE_SCHEME)):
        return None
    return swap_prefix(absolute(local) if local else os.getcwd(), read_maps(maps))


def real_path(folder: str, agent: Agent) -> str:
    """Only the server can resolve `folder`, so `initialize` must have asked about it.

    Raises ActpError if it did not resolve it.
    """
    path = agent.real_path(folder)
    if not path:
        raise ActpError(
            f"the server has no folder {folder} that this token may use. "
            "Name one with --cwd actp://WORKSPACE."
        )
    return path


def sessions_in(folder: str, listed: list[Session], agent: Agent) -> list[Session]:
    path = real_path(folder, agent)
    return [session for session in listed if session["cwd"] == path]


def require_folder(folder: str, session: Session, agent: Agent) -> None:
    """Raises ActpError unless the session works in that folder."""
    if agent.real_path(folder) != session["cwd"]:
        raise ActpError(
            one_line(f"session {session['id']} works in {session['cwd']}, not in {folder}. ")
            + " A session keeps its folder: leave out --cwd and --here, or start a new session."
        )
