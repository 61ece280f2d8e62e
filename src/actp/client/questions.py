"""An agent's questions, put to a person in a terminal.

A dialogue is a generator: it yields what to ask, is sent the line that was typed, and returns the
JSON-RPC result. So it never blocks, and can be dropped when somebody else answers first.
"""

import math
from collections.abc import Generator
from typing import Any

from actp.acp.conversation import Json, ToolCall, field_choices, mapping, objects, string
from actp.client.screen import BOLD, YELLOW, Screen
from actp.client.text import one_line

Dialogue = Generator[str, str, Json]

CANCELLED: Json = {"outcome": {"outcome": "cancelled"}}


def pick(params: Json, kind: str) -> Json:
    """Answer a permission request with its first option of `kind`, or cancel it."""
    for option in objects(params.get("options")):
        if option.get("kind") == kind:
            return _selected(option)
    return CANCELLED


def _selected(option: Json) -> Json:
    return {"outcome": {"outcome": "selected", "optionId": option.get("optionId")}}


def permission(screen: Screen, params: Json, tool: ToolCall, *, enter_cancels: bool) -> Dialogue:
    options = objects(params.get("options"))
    screen.line(f"Permission needed: {one_line(tool.title)}", f"{BOLD};{YELLOW}")
    screen.details(tool)
    _menu(screen, [string(option.get("name")) for option in options])
    while options:
        typed = yield f"Choose 1-{len(options)}{' (Enter cancels)' if enter_cancels else ''}: "
        if chosen := _numbered(typed, options):
            return _selected(chosen[0])
        if not typed and enter_cancels:
            break
    return CANCELLED


def elicitation(screen: Screen, params: Json) -> Dialogue:
    screen.line(f"Question: {string(params.get('message'))}", f"{BOLD};{YELLOW}")
    if url := string(params.get("url")):
        screen.line(f"  Open {one_line(url)}")
    schema = mapping(params.get("requestedSchema"))
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    content = {}
    for name, spec in mapping(schema.get("properties")).items():
        value = yield from _field(screen, name, mapping(spec), name in required)
        if value is not None:
            content[name] = value
    _menu(screen, ["Done" if url else "Send", "Decline"])
    results = [{"action": "accept"} | ({} if url else {"content": content}), {"action": "decline"}]
    while not (chosen := _numbered((yield "Choose 1-2: "), results)):
        pass
    return dict(chosen[0])


def _field(screen: Screen, name: str, spec: Json, required: bool) -> Generator[str, str, Any]:
    label = one_line(string(spec.get("title")) or name)
    if description := string(spec.get("description")):
        screen.line(description)
    choices = field_choices(spec)
    _menu(screen, [title for title, _ in choices])
    default, kind = spec.get("default"), spec.get("type")
    hint = " (numbers, with commas)" if kind == "array" else ""
    if default is not None or not required:
        hint += " (Enter skips)" if default is None else f" (Enter for {one_line(str(default))})"
    while True:
        typed = yield f"{label}{hint}: "
        if not typed and (default is not None or not required):
            return default
        if typed and (value := _value(typed, kind, [value for _, value in choices])) is not None:
            return value


def _value(typed: str, kind: object, choices: list[Any]) -> Any:
    """What was typed as the field's type, or None if it is not one."""
    if kind == "array":
        picks = [_numbered(word, choices) for word in typed.replace(",", " ").split()]
        return [chosen[0] for chosen in picks] if all(picks) else None
    if choices:
        return next(iter(_numbered(typed, choices)), None)
    try:
        if kind == "number":
            return float(typed) if math.isfinite(float(typed)) else None
        return int(typed) if kind == "integer" else typed
    except ValueError:
        return None


def _menu(screen: Screen, names: list[str]) -> None:
    for number, name in enumerate(names, 1):
        screen.line(f"  {number}. {one_line(name)}")


def _numbered(typed: str, items: list[Any]) -> list[Any]:
    """The item with the number that was typed, in a list that is empty if there is none."""
    return [item for number, item in enumerate(items, 1) if typed == str(number)]
