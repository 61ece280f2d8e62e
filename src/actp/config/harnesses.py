"""The catalog that AGENT_CONFIG_PATH names: agents with only the environment that it selects."""

import os
import re
from typing import Annotated, NoReturn, TypeVar

import msgspec
from msgspec import Meta, Raw

from actp.config.reading import read_text
from actp.config.schema import Agent, ServerSettings, Workspace, parse_agent_id
from actp.errors import ActpError

CATALOG_VARIABLE = "AGENT_CONFIG_PATH"
LARGEST_CATALOG_BYTES = 65_536
MAX_CONNECTIONS = 64
ALWAYS_INHERITED = {
    "PATH",
    "HOME",
    "USER",
    "LANG",
    "TMPDIR",
    "TERM",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
}
RESERVED_VARIABLES = ("ACTP_TOKEN", "ACTP_RUN", "KERNEL_ACP_BRIDGE_TOKEN")

S = TypeVar("S")


class Harness(Agent, kw_only=True):
    """Its `max_links` is the catalog's `maxConnections`, which all harnesses share."""

    cwd: str
    inherit_env: list[str]

    def inherited(self, environment: dict[str, str]) -> dict[str, str]:
        """The part of the server's environment that it gets. Raises ActpError."""
        for name in self.inherit_env:
            if not environment.get(name):
                raise ActpError(
                    f"harness {self.id} inherits {name}, which is not set for the server. "
                    "Set it and start the server again, or take it out of inheritEnv."
                )
        if not os.path.isdir(self.cwd):
            raise ActpError(f"the cwd of harness {self.id}, {self.cwd}, is not a folder; create it")
        names = ALWAYS_INHERITED | set(self.inherit_env)
        return {name: value for name, value in environment.items() if name in names}


class _Entry(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    command: str
    cwd: str
    args: list[str] | None = None
    env: dict[str, str] | None = None
    inherit_env: list[str] | None = None


class _Catalog(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    max_connections: Annotated[int, Meta(ge=1, le=MAX_CONNECTIONS)]
    harnesses: Annotated[dict[str, Raw], Meta(min_length=1)]
    acpremote: str = ""  # the relay's program, for hosts that need one


def add_harnesses(server: ServerSettings) -> None:
    """Add the catalog, if one is named. Raises ActpError, naming the field."""
    if not (path := os.environ.get(CATALOG_VARIABLE)):
        return
    try:
        catalog = _decode(_read(path), _Catalog, "")
        for name, entry in catalog.harnesses.items():
            _add(server, name, _decode(entry, _Entry, f".harnesses.{name}"), catalog)
    except ValueError as error:
        raise ActpError(f"{path} ({CATALOG_VARIABLE}): {error}") from None
    server.harness_route = True


def _read(path: str) -> str:
    try:
        size = os.path.getsize(path)
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None
    if size > LARGEST_CATALOG_BYTES:
        raise ValueError(f"a catalog may have {LARGEST_CATALOG_BYTES:,} bytes; this has {size:,}")
    return read_text(path)


def _decode(text: str | Raw, kind: type[S], where: str) -> S:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        field = (where + place.rstrip("`")).lstrip(".")
        raise ValueError(f"{field}: {problem}" if field else problem) from None
    except msgspec.DecodeError as error:
        raise ValueError(_not_json(text, str(error))) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _not_json(text: str | Raw, problem: str) -> str:
    """Reword a syntax error with a line number in place of msgspec's byte offset."""
    found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", problem)
    if not found:
        return "not valid JSON: it is empty or cut short" if "truncated" in problem else problem
    data = text.encode() if isinstance(text, str) else bytes(text)
    line = data.count(b"\n", 0, int(found[2])) + 1
    return f"line {line} is not valid JSON ({found[1]}). JSON has no comments or trailing commas."


def _add(server: ServerSettings, name: str, entry: _Entry, catalog: _Catalog) -> None:
    _check(name, entry)
    cwd = os.path.normpath(entry.cwd)
    if server.agent(name):
        _fail(name, "", "the settings have an agent of this name too; rename one")
    if Workspace(name, cwd) not in server.workspaces:
        if any(workspace.name == name for workspace in server.workspaces):
            _fail(name, ".cwd", f"the settings have another workspace called {name}; rename one")
        server.workspaces.append(Workspace(name, cwd))
    harness = Harness(
        id=name,
        command=entry.command,
        args=entry.args or [],
        env=entry.env or {},
        cwd=cwd,
        inherit_env=entry.inherit_env or [],
        max_links=catalog.max_connections,
        spare=False,
    )
    server.agents.append(harness)


def _check(name: str, entry: _Entry) -> None:
    try:
        parse_agent_id(name)
    except ValueError as error:
        _fail(name, "", f"in a name, {error}")
    env = entry.env or {}
    for field, path in ((".command", entry.command), (".cwd", entry.cwd)):
        if not os.path.isabs(path) or "\0" in path:
            _fail(name, field, "must be a full path")
    for field, texts in ((".args", entry.args or []), (".env", list(env.values()))):
        if any("\0" in text for text in texts):
            _fail(name, field, "must not hold a NUL character")
    for field, variables in ((".env", list(env)), (".inheritEnv", entry.inherit_env or [])):
        for variable in variables:
            if not re.fullmatch(r"[^=\0]+", variable):
                _fail(name, field, "a variable's name must not be empty, or hold = or NUL")
            if variable in RESERVED_VARIABLES:
                _fail(name, field, f"{variable} cannot be given to an agent")


def _fail(name: str, field: str, problem: str) -> NoReturn:
    raise ValueError(f"harnesses.{name}{field}: {problem}")
