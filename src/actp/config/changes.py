"""Change a server's settings. Comments stay, and a change that is not valid changes nothing."""

import os
from collections.abc import Callable

from actp.config import editing
from actp.config.catalog import PRESETS
from actp.config.home import absolute
from actp.config.names import unused_name, workspace_name
from actp.config.reading import Document, read_text
from actp.config.saving import write_edited
from actp.config.schema import ServerSettings, SettingsFile, Tunnel
from actp.config.settings import parse_settings
from actp.config.tokens import load_tokens
from actp.config.writing import locked
from actp.errors import ActpError

_AGENTS = ("server", "agents")
_WORKSPACES = ("server", "workspaces")


def known_preset(key: str) -> str:
    if key not in PRESETS:
        raise ActpError(f"there is no preset {key!r}")
    return key


def add_agent(path: str, preset: str) -> None:
    usual_name = PRESETS[known_preset(preset)].agent_id or preset

    def change(text: str, server: ServerSettings) -> str:
        name = unused_name(usual_name, [agent.id for agent in server.agents])
        return editing.appended(text, _AGENTS, {"id": name, "preset": preset})

    edit_server(path, change)


def remove_agent(path: str, agent_id: str) -> None:
    def change(text: str, server: ServerSettings) -> str:
        ids = [agent.id for agent in server.agents]
        return editing.removed(text, _AGENTS, index_of(ids, agent_id))

    edit_server(path, change)


def add_workspace(path: str, folder: str) -> None:
    folder = absolute(folder)
    if not os.path.isdir(folder):
        raise ActpError(f"{folder} is not a folder")

    def change(text: str, server: ServerSettings) -> str:
        if any(workspace.path == folder for workspace in server.workspaces):
            raise ActpError(f"{folder} is shared already")
        name = unused_name(workspace_name(folder), taken_workspace_names(server))
        return editing.appended(text, _WORKSPACES, {"name": name, "path": folder})

    edit_server(path, change)


def taken_workspace_names(server: ServerSettings) -> set[str]:
    """Also a removed folder's name, if a token lists it: that token would get the next folder."""
    taken = {workspace.name for workspace in server.workspaces}
    for token in load_tokens(server).values():
        taken.update(token.workspaces)
    return taken


def remove_workspace(path: str, name: str) -> None:
    def change(text: str, server: ServerSettings) -> str:
        names = [workspace.name for workspace in server.workspaces]
        return editing.removed(text, _WORKSPACES, index_of(names, name))

    edit_server(path, change)


def set_address(path: str, listen: str, tunnel: Tunnel) -> None:
    def change(text: str, server: ServerSettings) -> str:
        for keys, old, new in (
            (["listen"], server.listen, listen),
            (["tunnel", "mode"], server.tunnel.mode, tunnel.mode),
            (["tunnel", "token_env"], server.tunnel.token_env, tunnel.token_env),
        ):
            if new and new != old:
                text = editing.assigned(text, ["server", *keys], new)
        return text

    edit_server(path, change)


def index_of(names: list[str], name: str) -> int:
    if name not in names:
        raise ActpError(f"{name!r} is not in the settings file")
    return names.index(name)


def edit_server(path: str, change: Callable[[str, ServerSettings], str]) -> None:
    with locked(path):
        before = read_text(path)
        parse_settings(Document(path, before)).require_server()
        server = Document(path, before).read(SettingsFile).server  # only what the file itself has
        assert server
        after = change(before, server)
        try:
            parse_settings(Document(path, after))
        except ActpError as error:
            raise ActpError(
                f"nothing was changed, as the settings would be wrong: {error}"
            ) from None
        write_edited(path, after)
