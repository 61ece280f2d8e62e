"""A real MCP server, made with the official SDK. Its arguments: a folder, then a transport and a
port if it is not to use stdio. Each call of `note` adds a line to the file `notes` there."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

SECRET = "laptop-only-secret"


def entry(folder, name="laptop"):
    """As an editor names it."""
    env = [{"name": "TOOL_KEY", "value": SECRET}]
    return {"name": name, "command": sys.executable, "args": [__file__, str(folder)], "env": env}


def notes(folder):
    path = folder / "notes"
    return path.read_text().split() if path.exists() else []


@contextmanager
def over_http(folder, transport, port):
    from .waiting import wait_until

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    argv = [sys.executable, __file__, str(folder), transport, str(port)]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(listens, "the MCP server to listen")
            yield process
        finally:
            process.kill()


def main(folder, transport="stdio", port=None):
    from mcp.server.mcpserver import Context, MCPServer

    server = MCPServer("laptop", log_level="ERROR")

    @server.tool()
    async def note(word: str, gate: str = "") -> str:
        """Notes a word. Then waits for the file `gate`, if one is named."""
        with open(Path(folder, "notes"), "a") as file:
            print(word, file=file)
        while gate and not Path(folder, gate).exists():
            await asyncio.sleep(0.02)
        return f"noted {word} in process {os.getpid()}."

    @server.tool()
    async def has_key(ctx: Context) -> bool:
        """Whether the secret has come, as a variable or a header."""
        headers = getattr(ctx.request_context.request, "headers", {})
        return SECRET in (os.environ.get("TOOL_KEY"), headers.get("x-key"))

    @server.tool()
    async def roots(ctx: Context) -> str:
        """The client's roots."""
        return " ".join(str(root.uri) for root in (await ctx.session.list_roots()).roots)

    @server.tool()
    async def big(size: int) -> str:
        """So many bytes."""
        return "x" * size

    server.run(transport, **({"port": int(port)} if port else {}))


if __name__ == "__main__":
    sys.path.pop(0)  # its neighbours must not stand in for the SDK's imports
    main(*sys.argv[1:])
