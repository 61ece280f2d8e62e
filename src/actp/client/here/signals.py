"""Which of a session's messages mean that files may have changed. No I/O."""

from actp.wire import acp, rpc
from actp.wire.jsontext import dig, text
from actp.wire.rpc import Message

# The kinds of update that are read. All others pass in bulk.
READ_UPDATES = frozenset(
    ("tool_call", "tool_call_update", "state_update", "subagent_update", "user_message_chunk")
)
_ONLY_READS = frozenset(("read", "search", "think", "fetch", "switch_mode"))
_FINISHED = frozenset(("completed", "failed", "cancelled"))
MAX_OPEN_CALLS = 1000


class Signals:
    def __init__(self) -> None:
        self._reading: set[str] = set()  # the open tool calls that write nothing

    def follows_edits(self, message: Message) -> bool:
        """Whether the agent may have edited files just before this notification from the server."""
        if message.method == acp.TURN_MARK:
            return text(message.params, "state") == "ended"
        update = message.params.get("update")
        if text(update, "sessionUpdate") == "state_update":
            return text(update, "state") == "idle"
        call = text(update, "toolCallId")
        kind = text(update, "kind")
        if kind in _ONLY_READS and len(self._reading) < MAX_OPEN_CALLS:
            self._reading.add(call)
        elif kind:
            self._reading.discard(call)
        if not call or text(update, "status") not in _FINISHED:
            return False
        only_read = call in self._reading
        self._reading.discard(call)
        return not only_read


def lets_agent_go_on(answer: Message) -> bool:
    """Whether the agent goes on after this answer. One that goes with Stop must not wait."""
    result = answer.fields.get("result")
    cancels = dig(result, "outcome", "outcome") == "cancelled" or dig(result, "action") == "cancel"
    return not (answer.failed or cancels)


def cancelled(request: bytes) -> bytes:
    """The reply to a request that was withdrawn while it waited for files."""
    message = rpc.parse(request)
    assert message and message.id is not None
    if message.method == "session/prompt":
        return rpc.result(message.id, {"stopReason": "cancelled"})
    return rpc.error(message.id, rpc.RpcError(rpc.CANCELLED, "request cancelled"))
