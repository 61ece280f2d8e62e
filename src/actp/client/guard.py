"""What the bridge does to messages. No I/O.

It protects the client's machine whatever the server sends, and knows which requests are open, so
that it can answer them when the server cannot.
"""

import re
from collections.abc import Callable

from actp.client.login_help import LoginHelp
from actp.client.paths import Paths
from actp.wire import acp, lines, mcp, rpc
from actp.wire.jsontext import members
from actp.wire.rpc import Message, RpcError

MAX_WAITING_BYTES = 256 << 20  # of messages that the server has not acknowledged
_MAY_OFFER_LOGINS = re.compile(rb"authMethods|agentCapabilities|\\u").search

Lines = list[bytes]


class Guard:
    """With `offer_mcp`, the client's MCP servers are all sent as it has described them."""

    def __init__(
        self, paths: Paths, logins: LoginHelp, say: Callable[[str], None], offer_mcp: bool = False
    ) -> None:
        self.logins = logins
        self._offer_mcp = offer_mcp
        self._open: dict[bytes, bytes] = {}  # the client's requests: each id's key, and its text
        self._abandoned: list[bytes] = []  # failed here already, so their replies are swallowed
        self._paths = paths
        self._say = say

    @property
    def has_open_requests(self) -> bool:
        return bool(self._open)

    def from_client(self, data: bytes, limit: int, waiting: int) -> tuple[bytes, bytes]:
        """Returns lines for the server, and errors for the client.

        `limit` is the longest message, and `waiting` the bytes not yet acknowledged. Sizes are
        checked before a message gets a number, so that none is sent that cannot be received.
        """
        onward: Lines = []
        back: Lines = []
        data = rpc.clean(data)
        batch = lines.split(data)
        for line in batch:
            message = rpc.parse(line)
            if message and (reply := self.logins.client_sent(message)):
                back.append(reply)
                continue
            if message:
                line = self._rewritten(message)
            elif not line.strip():
                continue
            if not message or len(line) > limit:
                self._reject(message or rpc.salvage(line), rpc.why_unfit(line, limit), onward, back)
            elif message.method and waiting > MAX_WAITING_BYTES:
                reason = (
                    f"{MAX_WAITING_BYTES >> 20} MiB already wait for the server; try again later"
                )
                self._reject(message, RpcError(rpc.INTERNAL_ERROR, reason), onward, back)
            else:
                onward.append(line)
                if message.method and message.id is not None:
                    self._open[rpc.id_key(message.id)] = message.id
        return data if onward == batch else lines.join(onward), lines.join(back)

    def _rewritten(self, message: Message) -> bytes:
        changed = self._paths.changes_anything and self._paths.to_server(message)
        if not self._offer_mcp and b"mcpServers" in message.line:
            changed |= mcp.withhold_private(message.params)
        if message.method == "initialize" and message.params:
            if dropped := acp.remove_client_powers(message.params):
                self._say(
                    f"not offered to the agent, which is on another machine: {', '.join(dropped)}"
                )
        elif not changed:
            return message.line
        return message.changed(params=message.params)

    def _reject(self, message: Message, problem: RpcError, onward: Lines, back: Lines) -> None:
        self._say(str(problem))
        if message.id is None:
            return
        if message.method:  # a request fails for the client
            back.append(rpc.error(message.id, problem))
        else:  # an answer fails for the agent
            onward.append(rpc.error(message.id, problem))

    def updates_from_server(self, data: bytes) -> bytes:
        """As `from_server`, for lines of which `rpc.only_updates` holds."""
        if not self._paths.changes_anything:
            return data
        return lines.join(self._paths.to_client(lines.split(data)))

    def from_server(self, data: bytes) -> tuple[bytes, bytes]:
        """Returns lines for the client, and refusals for the server."""
        onward: Lines = []
        back: Lines = []
        for session, _, batch in rpc.scan(data):
            if session:
                onward += batch
                continue
            for line in batch:
                if not (message := rpc.parse(line)):
                    continue
                if message.ambiguous or (message.method and acp.acts_on_client(message.method)):
                    self._say(f"refused the server's call of {message.method}")
                    if message.id is not None:
                        back.append(rpc.error(message.id, acp.refuse_on_client(message.method)))
                elif message.method:
                    onward.append(line)
                elif reply := self._reply(message):
                    onward.append(self.logins.improved(reply))
        if self._paths.changes_anything:
            onward = self._paths.to_client(onward)
        return lines.join(onward), lines.join(back)

    def _reply(self, message: Message) -> bytes:
        """The line that the client gets for a response: none, if its request has failed here."""
        key = rpc.id_key(message.id or b"")
        if key in self._abandoned:
            self._abandoned.remove(key)
            return b""
        self._open.pop(key, None)
        if not _MAY_OFFER_LOGINS(message.line):
            return message.line
        result = members(message.fields.get("result")) or {}
        had_logins = acp.remove_terminal_logins(result)
        return message.changed(result=result) if had_logins else message.line

    def fail_open_requests(self, unsent: bytes, reason: str) -> tuple[bytes, bytes]:
        """Returns the lines of `unsent` that are not requests, and errors for the client."""
        kept: Lines = []
        errors: Lines = []
        for message in filter(None, map(rpc.parse, lines.split(unsent))):
            if not message.method or message.id is None:
                kept.append(message.line)
            elif self._open.pop(rpc.id_key(message.id), None):
                problem = RpcError(rpc.INTERNAL_ERROR, f"{reason}. This request was never sent.")
                errors.append(rpc.error(message.id, problem))
        problem = RpcError(
            rpc.INTERNAL_ERROR, f"{reason}. This request may still be running there."
        )
        errors += [rpc.error(id, problem) for id in self._open.values()]
        self._abandoned += self._open
        self._open.clear()
        return lines.join(kept), lines.join(errors)
