"""An agent's questions as forms, and the forms' values as answers."""

import copy
import math
from dataclasses import dataclass
from typing import Any

from actp.acp.conversation import Conversation, ToolCall, field_choices, mapping, objects, string
from actp.doors.chat.markup import show
from actp.errors import ActpError
from actp.wire import acp
from actp.wire.jsontext import Json

METHODS = (acp.PERMISSION, acp.ELICITATION)


@dataclass
class Field:
    name: str
    spec: Json
    required: bool

    @property
    def title(self) -> str:
        return string(self.spec.get("title")) or self.name

    @property
    def choices(self) -> list[tuple[str, Any]]:
        return field_choices(self.spec)

    @property
    def preset(self) -> list[Any]:
        default = self.spec.get("default")
        return default if isinstance(default, list) else [default] * (default is not None)

    def read(self, typed: list[object]) -> Any:
        """Its value, from what was typed or the numbers of what was picked. Raises ValueError."""
        kind, first = self.spec.get("type"), string(typed[0])
        if choices := self.choices:
            picked = [value for number, (_, value) in enumerate(choices) if str(number) in typed]
            if not picked:
                raise ValueError(first)
            return picked if kind == "array" else picked[0]
        if kind == "array":
            return [word.strip() for word in first.split(",")]
        if kind == "number" and not math.isfinite(float(first)):
            raise ValueError(first)
        return int(first) if kind == "integer" else float(first) if kind == "number" else first


@dataclass
class Asked:
    id: int  # new each time that a link is asked
    key: str  # the same each time, so that a half-filled form survives a lost socket
    method: str
    params: Json
    _html: str = ""

    @property
    def fields(self) -> list[Field]:
        schema = mapping(self.params.get("requestedSchema"))
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        specs = mapping(schema.get("properties")).items()
        return [Field(name, mapping(spec), name in required) for name, spec in specs]

    @property
    def options(self) -> list[Json]:
        return objects(self.params.get("options"))

    def html(self, conversation: Conversation) -> str:
        if not self._html and self.method == acp.PERMISSION:
            call = mapping(self.params.get("toolCall"))
            owner = conversation.subagents.get(string(self.params.get("sessionId")), conversation)
            tool = copy.copy(owner.tool_call(string(call.get("toolCallId")))) or ToolCall("")
            tool.patch(call)
            self._html = show("permission", self, tool)
        elif not self._html:
            self._html = show("form", self)
        return self._html

    def result(self, choice: str, values: Json) -> Json:
        """`choice` is the button; `values` has a list for each field's number. Raises ActpError."""
        if self.method == acp.PERMISSION:
            for number, option in enumerate(self.options):
                if choice == str(number):
                    return {"outcome": {"outcome": "selected", "optionId": option.get("optionId")}}
            return {"outcome": {"outcome": "cancelled"}}
        if choice != "accept":
            return {"action": "decline"}
        content = {}
        for number, field in enumerate(self.fields):
            typed = values.get(str(number))
            try:
                if isinstance(typed, list) and any(typed):
                    content[field.name] = field.read(typed)
                elif field.required:
                    raise ValueError(field.name)
            except ValueError:
                raise ActpError(f"“{field.title}” needs a valid answer.") from None
        return {"action": "accept"} | ({} if self.params.get("url") else {"content": content})
