"""MCP servers that a client forwards. A session's set-up holds only placeholders for them."""

from actp.core.board import Board
from actp.core.records import Run
from actp.wire.jsontext import Json, Members, objects, text
from actp.wire.mcp import is_forwarded


def with_shims(board: Board, run: Run, setup: Members, version: int = 1) -> Members:
    """A set-up as the run's agent gets it: with our own command for each placeholder."""
    servers = objects(setup.get("mcpServers"))
    shim = board.rules.mcp_shim
    if shim is None or not any(map(is_forwarded, servers)):
        return setup

    def entry(server: Json) -> Json:
        name = text(server, "name")
        command, *args = shim(run)
        made = {"name": name, "command": command, "args": [*args, name, text(server, "id")]}
        return made | {"env": []} | ({} if version == 1 else {"type": "stdio"})

    return setup | {"mcpServers": [entry(s) if is_forwarded(s) else s for s in servers]}
