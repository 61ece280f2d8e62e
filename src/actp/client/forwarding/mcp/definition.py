"""An MCP server as its user described it. None of this but the name leaves the machine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from actp.wire.jsontext import Json, objects, text


class Definition(Struct, frozen=True, kw_only=True):
    """It has a `command` or a `url`."""

    name: str
    folder: str  # a command's working folder, and the only root that the server is told of
    command: str = ""
    args: Sequence[str] = ()
    env: Mapping[str, str] = {}
    url: str = ""
    headers: Mapping[str, str] = {}
    sse: bool = False  # the older transport over HTTP


class Transport(Protocol):
    def send(self, line: bytes) -> None:
        """Takes one message for the server. May block."""

    def close(self) -> None:
        """May block for a few seconds."""


class Listener(Struct, frozen=True):
    """What a transport reports to, from threads of its own."""

    on_line: Callable[[bytes], None]
    # The reason, which the agent may read, and details that are only for the user.
    on_end: Callable[[str, str], None]


def from_acp(entry: Json, folder: str) -> Definition:
    """Reads an entry of `mcpServers`."""
    name = text(entry, "name")
    if "command" in entry:
        args = entry.get("args")
        return Definition(
            name=name,
            folder=folder,
            command=text(entry, "command"),
            args=list(map(str, args)) if isinstance(args, list) else [],
            env=_pairs(entry, "env"),
        )
    return Definition(
        name=name,
        folder=folder,
        url=text(entry, "url"),
        headers=_pairs(entry, "headers"),
        sse=entry.get("type") == "sse",
    )


def _pairs(entry: Json, key: str) -> dict[str, str]:
    if isinstance(given := entry.get(key), dict):
        return {name: str(item) for name, item in given.items()}
    return {text(pair, "name"): text(pair, "value") for pair in objects(entry, key)}
