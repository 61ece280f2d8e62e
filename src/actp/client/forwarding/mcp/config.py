"""Reads `--mcp-config`: the files in which agents and editors list their MCP servers."""

import json
import os
import re
import tomllib
from collections.abc import Sequence
from typing import Any

import msgspec

from actp.client.forwarding.mcp.definition import Definition
from actp.config import jsonc
from actp.errors import ActpError
from actp.wire.jsontext import Json

# Claude Code, Cursor and Gemini; VS Code; Zed; Codex.
SECTIONS = ("mcpServers", "servers", "context_servers", "mcp_servers")
MAX_FILE_BYTES = 16 << 20
_VARIABLE = re.compile(r"\$\{(?:env:)?([^}]+?)(?::-([^}]*))?\}")

_Scalar = str | bool | int | float


class _Pair(msgspec.Struct):
    name: str
    value: _Scalar


class _Entry(msgspec.Struct):
    type: str = ""
    command: str = ""
    args: list[_Scalar] | None = None
    env: dict[str, _Scalar] | list[_Pair] | None = None
    env_file: str = msgspec.field(name="envFile", default="")
    cwd: str | None = None
    url: str = ""
    http_url: str = msgspec.field(name="httpUrl", default="")
    server_url: str = msgspec.field(name="serverUrl", default="")
    headers: dict[str, _Scalar] | list[_Pair] | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    bearer_token_env_var: str = ""
    enabled: bool = True
    disabled: bool = False
    # Limits that we would not enforce, so that the agent would get more than the file gives.
    enabled_tools: Any = None
    disabled_tools: Any = None
    include_tools: Any = msgspec.field(name="includeTools", default=None)
    exclude_tools: Any = msgspec.field(name="excludeTools", default=None)
    switched_off_tools: Any = msgspec.field(name="disabledTools", default=None)


def read_configs(paths: Sequence[str]) -> list[Definition]:
    """A later file's server replaces an earlier one of its name. Raises ActpError."""
    found: dict[str, Definition] = {}
    for path in paths:
        try:
            for name, entry in _entries(_load(path)).items():
                if definition := _define(name, entry):
                    found[name] = definition
        except OSError as error:
            raise ActpError(f"--mcp-config: cannot read {path}: {error.strerror}") from None
        except jsonc.Mistake as error:
            raise ActpError(f"--mcp-config: {path}, line {error.line}: {error}") from None
        except ValueError as error:
            raise ActpError(f"--mcp-config: {path}: {error}") from None
    return list(found.values())


def _load(path: str) -> Any:
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read(MAX_FILE_BYTES)
    try:
        content = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    return tomllib.loads(content) if path.lower().endswith(".toml") else jsonc.loads(content)


def _entries(document: Any) -> Json:
    if isinstance(document, dict) and isinstance(document.get("mcp"), dict):
        document = document | document["mcp"]  # VS Code's settings
    sections = [key for key in SECTIONS if isinstance(document, dict) and key in document]
    if not sections:
        raise ValueError('it lists no servers. Write {"mcpServers": {"NAME": {"command": "..."}}}.')
    entries: Json = {}
    for key in sections:
        listed = document[key]
        if isinstance(listed, list) and all(isinstance(e, dict) and e.get("name") for e in listed):
            listed = {str(entry["name"]): entry for entry in listed}  # as ACP has them
        if not isinstance(listed, dict):
            raise ValueError(f"`{key}` must hold the servers by their names")
        entries |= listed
    return entries


def _define(name: str, given: Any) -> Definition | None:
    """None for a server that is switched off."""
    try:
        entry = msgspec.convert(given, _Entry, strict=False)
        if entry.disabled or not entry.enabled:
            return None
        _check(entry)
        return _definition(name, entry)
    except ValueError as error:
        raise ValueError(f"server {name}: {error}") from None


def _check(entry: _Entry) -> None:
    if bool(entry.command) == bool(entry.url or entry.http_url or entry.server_url):
        raise ValueError("give it either a `command` or a `url`")
    if entry.env_file:
        raise ValueError("`envFile` is not read. Put the variables in `env`.")
    denies = entry.disabled_tools or entry.exclude_tools or entry.switched_off_tools
    if denies or entry.enabled_tools is not None or entry.include_tools is not None:
        raise ValueError("actp cannot limit its tools. Remove that list, or the server.")


def _definition(name: str, entry: _Entry) -> Definition:
    headers = _mapping(entry.headers) | entry.http_headers
    headers |= {header: _variable(key) for header, key in entry.env_http_headers.items()}
    if entry.bearer_token_env_var:
        headers["Authorization"] = f"Bearer {_variable(entry.bearer_token_env_var)}"
    url = _expand(entry.url or entry.http_url or entry.server_url)
    if url and not url.lower().startswith(("http://", "https://")):
        raise ValueError("its URL must begin with http:// or https://")
    return Definition(
        name=name,
        folder=os.path.abspath(os.path.expanduser(_expand(entry.cwd or "."))),
        command=_expand(entry.command),
        args=list(map(_expand, entry.args or [])),
        env=_mapping(entry.env),
        url=url,
        headers=headers,
        sse=entry.type.lower() == "sse" or (not entry.type and url.endswith("/sse")),
    )


def _mapping(given: dict[str, _Scalar] | list[_Pair] | None) -> dict[str, str]:
    if isinstance(given, list):
        given = {pair.name: pair.value for pair in given}
    return {name: _expand(item) for name, item in (given or {}).items()}


def _expand(item: _Scalar) -> str:
    if not isinstance(item, str):
        return json.dumps(item)
    return _VARIABLE.sub(lambda found: _variable(found[1], found[2]), item)


def _variable(name: str, default: str | None = None) -> str:
    editors = {"workspaceFolder": os.getcwd(), "userHome": os.path.expanduser("~")}
    found = editors.get(name) or os.environ.get(name)
    if not found and default is not None:
        return default
    if found is None:
        raise ValueError(f"the variable {name} is not set. Set it, or write the value in the file.")
    return found
