"""The few shapes of the Model Context Protocol (MCP) that actp reads or writes."""

import ipaddress
import socket
from urllib.parse import urlsplit

from actp.wire import rpc
from actp.wire.jsontext import Json, Members, dig, encode, text, value
from actp.wire.rpc import Message, RpcError

INITIALIZE = "initialize"
INITIALIZED = "notifications/initialized"
DISCOVER = "server/discover"  # takes the handshake's place from revision 2026-07-28 on
CANCELLED = "notifications/cancelled"
CALL_TOOL = "tools/call"
LIST_TOOLS = "tools/list"
HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")  # newest first
OPENS_SESSION = ("session/new", "session/load", "session/resume", "session/fork")
# In `mcpServers`, the type of a placeholder for a server that stays on the client. It has only a
# `name` and an `id`.
FORWARDED = "actp/forwarded"
WITHHELD = "actp/withheld"  # has only a `name`, with which the server tells the user of it
_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"  # on every request, from 2026-07-28 on


def tool_result(words: str, *, failed: bool = False) -> Json:
    return {"content": [{"type": "text", "text": words}], "isError": failed}


def cancelled_id(message: Message) -> bytes:
    """The key of the request that a cancellation names."""
    return rpc.id_key(encode(message.params.get("requestId")))


def failure(request: Message, words: str) -> bytes:
    """The answer to a request that could not be served. A model gets to read a tool's error."""
    assert request.id is not None
    if request.method != CALL_TOOL:
        return rpc.error(request.id, RpcError(rpc.INTERNAL_ERROR, words))
    result = tool_result(words, failed=True)
    if dig(request.params, "_meta", _VERSION_KEY):
        result["resultType"] = "complete"
    return rpc.result(request.id, result)


def unserved(request: Message, server: str, problem: str) -> bytes:
    return failure(request, f"actp: the MCP server {server} on the user's machine {problem}.")


def is_request(message: Message) -> bool:
    return bool(message.method) and message.id is not None


def is_forwarded(server: Json) -> bool:
    return server.get("type") == FORWARDED


def is_private(server: Json) -> bool:
    """Whether an entry of `mcpServers` depends on the client's machine, or may hold a key."""
    if "url" not in server:
        return "command" in server
    url = text(server, "url")
    if "command" in server or server.get("headers") or is_local_url(url):
        return True
    parts = urlsplit(url)
    return bool(parts.query) or "@" in parts.netloc


def withhold_private(params: Members) -> bool:
    """Leaves only the names of the private servers. Returns whether there were any."""
    servers = value(params.get("mcpServers"))
    if not isinstance(servers, list):
        return False
    kept = [
        {"type": WITHHELD, "name": text(server, "name")}
        if isinstance(server, dict) and is_private(server)
        else server
        for server in servers
    ]
    if kept == servers:
        return False
    params["mcpServers"] = kept
    return True


def is_local_url(url: str) -> bool:
    """Whether `url` leads to the machine that opens it. One that we cannot read might."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").rstrip(".")
    except ValueError:
        return True
    unclear = not host or not host.isascii() or "\\" in parts.netloc or "%" in host
    if unclear or host == "localhost" or host.endswith(".localhost"):
        return True
    try:  # inet_aton reads 127.1 and 0x7f000001 as the agent's HTTP library would
        address = ipaddress.ip_address(host if ":" in host else socket.inet_aton(host))
    except (OSError, ValueError):
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
