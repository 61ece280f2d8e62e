"""`actp peer mcp`: serves the peer tools over MCP, on stdin and stdout."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from actp import __version__
from actp.errors import ActpError
from actp.peer import mcp_tools
from actp.peer.sdk import RelayClient
from actp.wire import mcp, rpc
from actp.wire.jsontext import Json, encode, text, value
from actp.wire.rpc import Message, RpcError

MAX_OPEN_CALLS = 64


class PeerTools:
    """`open_node` is called for each tool call, since a node may start after its agent."""

    def __init__(self, open_node: Callable[[], RelayClient]) -> None:
        self._open_node = open_node
        self._calls: dict[bytes, RelayClient] = {}  # by their ids' keys
        self._stdout_lock = threading.Lock()

    def serve(self) -> None:
        """Until stdin ends."""
        for line in sys.stdin.buffer:
            if message := rpc.parse(line):
                self._receive(message)
            elif line.strip():
                self._write(rpc.error(b"null", RpcError(rpc.PARSE_ERROR, "not JSON-RPC")))

    def _receive(self, message: Message) -> None:
        if message.method == mcp.CANCELLED:
            # The node sees that nobody waits, and keeps a late answer in the inbox.
            if node := self._calls.pop(mcp.cancelled_id(message), None):
                node.close(final=True)
        elif message.id is None or not message.method:
            return
        elif message.method == mcp.CALL_TOOL:
            self._start_call(message.id, message)
        elif (result := _fixed_result(message)) is not None:
            self._write(rpc.result(message.id, result))
        else:
            self._write(rpc.error(message.id, RpcError(rpc.METHOD_NOT_FOUND, "method not found")))

    def _start_call(self, id: bytes, message: Message) -> None:
        params = message.params
        try:
            if len(self._calls) >= MAX_OPEN_CALLS:
                raise ActpError(f"{MAX_OPEN_CALLS} calls are already waiting. Try again later.")
            tool = mcp_tools.read_call(text(params.get("name")), value(params.get("arguments")))
            node = self._open_node()
        except ActpError as error:
            self._write(rpc.result(id, mcp.tool_result(str(error), failed=True)))
            return
        self._calls[rpc.id_key(id)] = node
        threading.Thread(target=self._call, args=(id, tool, node), daemon=True).start()

    def _call(self, id: bytes, tool: mcp_tools.Tool, node: RelayClient) -> None:
        try:
            with node:
                result = mcp.tool_result(encode(tool.run(node)).decode())
        except ActpError as error:
            result = mcp.tool_result(str(error), failed=True)
        if self._calls.pop(rpc.id_key(id), None):
            self._write(rpc.result(id, result))

    def _write(self, line: bytes) -> None:
        with self._stdout_lock, suppress(OSError):  # the agent has gone, and stdin ends next
            sys.stdout.buffer.write(line + b"\n")
            sys.stdout.buffer.flush()


def _fixed_result(message: Message) -> Json | None:
    if message.method == mcp.INITIALIZE:
        wanted = text(message.params.get("protocolVersion"))
        known = mcp.HANDSHAKE_VERSIONS
        return {
            "protocolVersion": wanted if wanted in known else known[0],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "actp-peer", "version": __version__},
        }
    if message.method == mcp.LIST_TOOLS:
        return {"tools": [tool.listing() for tool in mcp_tools.TOOLS.values()]}
    return {} if message.method == "ping" else None
