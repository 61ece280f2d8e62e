"""Read actp.yaml, and check the rules that span several values."""

import os
import re
import sys
from collections.abc import Iterator
from urllib.parse import urlsplit

import msgspec
from ruamel.yaml.nodes import MappingNode

from actp.config import values
from actp.config.harnesses import add_harnesses
from actp.config.home import settings_path
from actp.config.reading import Document
from actp.config.saved_remote import SavedRemote
from actp.config.schema import (
    DEFAULT_LISTEN,
    EVERY,
    SETTINGS_VERSION,
    Agent,
    ServerSettings,
    Settings,
    SettingsFile,
    Token,
    Workspace,
)
from actp.config.ssh_url import SCHEME, parse_ssh_url
from actp.errors import ActpError

__all__ = ["Agent", "ServerSettings", "Settings", "Workspace", "load_settings"]


def load_settings(path: str | None = None) -> Settings:
    """Raises ActpError for a mistake. A missing file is one only if `path` names it."""
    if path and not os.path.exists(settings_path(path)):
        raise ActpError(f"there is no settings file at {settings_path(path)}; check --config")
    return parse_settings(Document(settings_path(path)))


def parse_settings(document: Document) -> Settings:
    _check_version(document)
    file = document.read(SettingsFile)
    check_remotes(document, file.remotes)
    if file.server:
        _check_listening(document, file.server)
        add_harnesses(file.server)
        _check_contents(document, file.server)
    return Settings(path=document.path, **msgspec.structs.asdict(file))


def unknown_references(server: ServerSettings, token: Token) -> Iterator[tuple[str, str]]:
    """The key and a description of each agent or workspace that a token names but is absent."""
    agents = [agent.id for agent in server.agents]
    workspaces = [workspace.name for workspace in server.workspaces]
    for key, names, what, known in (
        ("agents", [name for name in token.agents if name != EVERY], "agent", agents),
        ("workspaces", [w for w in token.workspaces if w != EVERY], "workspace", workspaces),
        ("default_workspace", filter(None, [token.default_workspace]), "workspace", workspaces),
        ("map", token.map.values(), "workspace", workspaces),
    ):
        for name in names:
            if name not in known:
                choices = ", ".join(known) or "none"
                yield key, f"there is no {what} {name!r} (the settings have: {choices})"


def check_remotes(document: Document, remotes: list[SavedRemote]) -> None:
    document.require_unique(remotes, "name", "a remote")
    for remote in remotes:
        try:
            remote.url = parse_url(remote.url)
        except ValueError as error:
            document.fail(remote, "url", f"remote {remote.name}: {error}")


def parse_url(text: str) -> str:
    """A server's URL without trailing slashes, and with its pin. Raises ValueError."""
    if text.strip().startswith(SCHEME):
        return parse_ssh_url(text.strip()).url
    base, _, pin = text.strip().partition("#")
    try:
        parts = urlsplit(base)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[\x00-\x20\x7f]", base):
        raise ValueError("the URL must be like https://HOST:PORT; `actp serve` prints it")
    if "@" in parts.netloc or "?" in base:
        raise ValueError("the URL must hold no user, password or query")
    if pin and (parts.scheme != "https" or not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", pin)):
        raise ValueError("only a whole pin can follow #, as in https://HOST:PORT#sha256=...")
    url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
    return f"{url}#{pin}" if pin else url


def _check_version(document: Document) -> None:
    # Before anything else, since a newer file's new keys would be reported as typing mistakes.
    if not isinstance(document.root, MappingNode):
        return
    for key, value in document.root.value:
        text = str(value.value) if key.value == "version" else ""
        if re.fullmatch(r"[0-9]{1,18}", text) and int(text) > SETTINGS_VERSION:
            raise ActpError(
                f"{document.path}:{key.start_mark.line + 1}: these settings are version {text}, "
                f"and this actp reads version {SETTINGS_VERSION}. Upgrade actp."
            )


def _check_listening(document: Document, server: ServerSettings) -> None:
    if not server.has_port:
        if server.tunnel.mode != "off" or sys.platform == "win32":
            problem = f"a tunnel, or a server on Windows, needs a port: set {DEFAULT_LISTEN}"
            document.fail(server, "listen", f"server.listen: {problem}")
        return
    try:
        values.parse_address(server.listen)
    except ValueError as error:
        document.fail(server, "listen", f"server.listen: {error}")
    if bool(server.tls_cert) != bool(server.tls_key):
        given = "tls_cert" if server.tls_cert else "tls_key"
        document.fail(server, given, "set both tls_cert and tls_key, or neither")
    if server.tls_cert and server.tunnel.mode != "off":
        document.fail(server, "tls_cert", "a tunnel brings its own TLS; remove it or tls_cert")
    if server.tunnel.mode == "named" and not server.tunnel.token_env:
        problem = "a named tunnel needs token_env, the variable that holds its token"
        document.fail(server.tunnel, "mode", problem)


def _check_contents(document: Document, server: ServerSettings) -> None:
    document.require_unique(server.workspaces, "name", "a workspace")
    document.require_unique(server.agents, "id", "an agent")
    document.require_unique(server.tokens, "name", "a token")
    for workspace in server.workspaces:
        if workspace.name == EVERY or "/" in workspace.name:
            document.fail(workspace, "name", "a workspace's name cannot be * or hold a /")
    for agent in server.agents:
        if not agent.command:
            document.fail(agent, "id", f"agent {agent.id} needs a `preset` or a `command`")
        if "claudeCode" in agent.keep_session_meta:
            problem = "claudeCode cannot be kept: a client could start programs through it"
            document.fail(agent, "keep_session_meta", problem)
        if any(not name or "=" in name for name in agent.env):
            document.fail(agent, "env", "write each variable of `env` as NAME: value")
    for token in server.tokens:
        for key, problem in unknown_references(server, token):
            document.fail(token, key, f"token {token.name}: {problem}")
