"""An agent's questions to a person. Each way of answering one returns the JSON-RPC result."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from actp.acp.conversation import Conversation
from actp.acp.fields import Field, read_fields
from actp.acp.parts import ToolCall, Turn
from actp.acp.shapes import Json, mapping, objects, string
from actp.wire import acp


@dataclass(frozen=True)
class Option:
    id: str
    name: str
    kind: str

    @property
    def allows(self) -> bool:
        return not self.kind.startswith("reject")

    @property
    def once(self) -> bool:
        return self.kind in ("allow_once", "reject_once")


@dataclass(eq=False)
class Permission:
    """`tool` has all that is known of the call: from the conversation, then from the request."""

    id: Any
    turn: Turn | None
    tool: ToolCall
    options: list[Option]
    description: str = ""

    def option(self, kind: str) -> Option | None:
        return next((option for option in self.options if option.kind == kind), None)

    def select(self, option: Option | None) -> Json:
        """With no option, the request is cancelled."""
        if option is None:
            return self.cancel()
        return {"outcome": {"outcome": "selected", "optionId": option.id}}

    def decline(self) -> Json:
        return self.select(self.option("reject_once"))

    def cancel(self) -> Json:
        return {"outcome": {"outcome": "cancelled"}}


@dataclass(eq=False)
class Form:
    """An elicitation: fields to fill in, or a `url` to visit."""

    id: Any
    turn: Turn | None
    message: str
    url: str
    fields: list[Field]

    def accept(self, values: Mapping[str, Any]) -> Json:
        """`values` is by field name; None or no entry skips a field. Raises InvalidAnswer."""
        if self.url:
            return {"action": "accept"}
        checked = {field.name: field.check(values.get(field.name)) for field in self.fields}
        content = {name: value for name, value in checked.items() if value is not None}
        return {"action": "accept", "content": content}

    def decline(self) -> Json:
        return {"action": "decline"}

    def cancel(self) -> Json:
        return {"action": "cancel"}


Question = Permission | Form


def read_question(
    id: Any, method: str, params: Json, conversation: Conversation
) -> Question | None:
    """None if the request is no question."""
    if method == acp.PERMISSION:
        return read_permission(id, params, conversation)
    if method == acp.ELICITATION:
        return read_form(id, params, conversation)
    return None


def read_permission(id: Any, params: Json, conversation: Conversation) -> Permission:
    turn = conversation.turn_of(string(params.get("sessionId")))
    options = [_read_option(option) for option in objects(params.get("options"))]
    description = string(params.get("description"))
    return Permission(id, turn, _read_tool(params, conversation), options, description)


def read_form(id: Any, params: Json, conversation: Conversation) -> Form:
    turn = conversation.turn_of(string(params.get("sessionId")))
    fields = read_fields(mapping(params.get("requestedSchema")))
    return Form(id, turn, string(params.get("message")), string(params.get("url")), fields)


def _read_option(option: Json) -> Option:
    kind = string(option.get("kind"))
    return Option(string(option.get("optionId")), string(option.get("name")) or kind, kind)


def _read_tool(params: Json, conversation: Conversation) -> ToolCall:
    subject = mapping(params.get("subject"))  # ACP v2
    update = mapping(params.get("toolCall") or subject.get("toolCall"))
    tool_call_id = string(update.get("toolCallId") or subject.get("toolCallId"))
    known = conversation.tool_call(tool_call_id, string(params.get("sessionId")))
    tool = copy.copy(known) or ToolCall(tool_call_id)
    tool.patch(update)
    tool.title = tool.title or string(params.get("title"))
    if subject.get("type") == "command":
        tool.raw_input = {"command": subject.get("command"), "cwd": subject.get("cwd")}
    return tool
