"""The lines between an agent's shim and the client that runs a forwarded MCP server.

A line is an MCP message, or a control: `#` and a JSON object with a `kind`.

    shim to client    hello {name, id, process, received}   a connection's first line
    server to shim    away {answers}       no client serves it now; a ready may follow
    client to shim    ready {process, received}
                      ended {reason, received}              the process is gone
    shim to server    remember {name, id}  then the answers, on a connection of their own

`process` names one start of the MCP server. If hello and ready name the same one, each end sends
again what follows the other's count of `received` lines. After ready, the shim also sends
empty lines as heartbeats, which are not counted. Shims outlive upgrades, so only add to these.
"""

from collections import deque

from actp.wire.jsontext import Json, encode, value

UNKNOWN_SERVER = "unknown_mcp_server"  # the code of a reset, from a client that has no such server
# What a lost connection can have swallowed is at most a stream's window and two sockets' buffers.
HISTORY_BYTES = 4 << 20
HEARTBEAT_SECONDS = 5.0
# After this long without bytes, a client drops the connection unread. It must be shorter than the
# shim's wait, or a call that has failed for the agent could still run when the client wakes.
SILENCE_SECONDS = 15.0
_MARK = b"#"


def control(kind: str, **fields: object) -> bytes:
    return _MARK + encode({"kind": kind, **fields})


def read_control(line: bytes) -> Json | None:
    found = value(line[1:]) if line.startswith(_MARK) else None
    return found if isinstance(found, dict) else None


class History:
    """Counts the lines that one end has sent, and keeps the latest."""

    def __init__(self) -> None:
        self._count = 0
        self._lines: deque[bytes] = deque()
        self._size = 0

    def add(self, line: bytes) -> None:
        self._count += 1
        self._lines.append(line)
        self._size += len(line)
        while self._size - len(self._lines[0]) > HISTORY_BYTES:
            self._size -= len(self._lines.popleft())

    def rewind(self, received: object) -> list[bytes] | None:
        """Takes back the lines after the first `received`. None if they are not all kept."""
        if type(received) is not int or not 0 <= self._count - received <= len(self._lines):
            return None
        missed = [self._lines.pop() for _ in range(self._count - received)]
        self._count = received
        self._size -= sum(map(len, missed))
        return missed[::-1]
