"""An agent's questions, put to a person in a terminal.

A dialogue is a generator: it yields what to ask, is sent the line that was typed, and returns the
JSON-RPC result. So it never blocks, and can be dropped when somebody else answers first.
"""

from collections.abc import Generator
from typing import Any

from actp.acp.fields import Field, InvalidAnswer
from actp.acp.questions import Form, Permission
from actp.acp.shapes import Json
from actp.client.screen import BOLD, DIM, RED, YELLOW, Screen
from actp.client.text import one_line

Dialogue = Generator[str, str, Json]

DECLINE = "/decline"
_HEADING = f"{BOLD};{YELLOW}"
_NO_POSITION = -1


class _Declined(Exception):
    pass


def ask_permission(screen: Screen, permission: Permission, *, enter_cancels: bool) -> Dialogue:
    screen.line(f"Permission needed: {one_line(permission.tool.heading)}", _HEADING)
    if permission.description:
        screen.line(permission.description)
    screen.details(permission.tool)
    options = permission.options
    _menu(screen, [option.name for option in options])
    hint = " (Enter cancels)" if enter_cancels else ""
    while options:
        typed = yield f"Choose 1-{len(options)}{hint}: "
        position = _position(typed, len(options))
        if position != _NO_POSITION:
            return permission.select(options[position])
        if not typed and enter_cancels:
            break
    return permission.cancel()


def ask_form(screen: Screen, form: Form) -> Dialogue:
    screen.line(f"Question: {form.message}", _HEADING)
    if form.url:
        screen.line(f"  Open {one_line(form.url)}")
    if form.fields:
        screen.line(f"(Type {DECLINE} to give no answer.)", DIM)
    values = {}
    try:
        for field in form.fields:
            values[field.name] = yield from _ask_field(screen, field)
    except _Declined:
        return form.decline()
    _menu(screen, ["Done" if form.url else "Send", "Decline"])
    while True:
        typed = yield "Choose 1-2: "
        if typed == "1":
            return form.accept(values)
        if typed in ("2", DECLINE):
            return form.decline()


def _ask_field(screen: Screen, field: Field) -> Generator[str, str, Any]:
    if field.description:
        screen.line(field.description)
    entries = [": ".join(filter(None, (each.title, each.description))) for each in field.choices]
    _menu(screen, entries)
    while True:
        typed = yield f"{one_line(field.title)}{_hint(field)}: "
        if typed == DECLINE:
            raise _Declined
        try:
            return _read_value(field, typed)
        except InvalidAnswer as problem:
            screen.line(one_line(str(problem)), RED)


def _hint(field: Field) -> str:
    hint = ""
    if field.is_list:
        hint = " (numbers, with commas)" if field.choices else " (with commas)"
    if field.defaults:
        hint += f" (Enter for {one_line(', '.join(map(str, field.defaults)))})"
    elif not field.required:
        hint += " (Enter skips)"
    return hint


def _read_value(field: Field, typed: str) -> Any:
    if not typed:
        return field.check(field.default)
    if not field.choices:
        return field.parse(typed)
    numbers = typed.replace(",", " ").split()
    return field.pick(_position(number, len(field.choices)) for number in numbers)


def _menu(screen: Screen, entries: list[str]) -> None:
    for number, entry in enumerate(entries, 1):
        screen.line(f"  {number}. {one_line(entry)}")


def _position(typed: str, count: int) -> int:
    """Where the entry with the typed number is in a menu of `count` entries."""
    numbers = [str(number) for number in range(1, count + 1)]
    return numbers.index(typed) if typed in numbers else _NO_POSITION
