"""MCP servers that a client forwards. A session's set-up holds only placeholders for them."""

from actp.config.catalog import preset_of
from actp.core.board import Board
from actp.core.records import Run
from actp.wire.jsontext import Json, Members, members, objects, text
from actp.wire.mcp import is_forwarded

# A prompt may follow at once, as on a revival, and would otherwise run without its tools.
START_MILLISECONDS = 15_000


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

    changes: Members = {"mcpServers": [entry(s) if is_forwarded(s) else s for s in servers]}
    agent = board.rules.server.agent(run.agent)
    if key := agent and preset_of(agent).mcp_wait_key:
        changes["_meta"] = {key: START_MILLISECONDS} | (members(setup.get("_meta")) or {})
    return setup | changes
