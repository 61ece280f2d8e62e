"""Renders an agent's question as an HTML form, and reads the submitted form as an answer."""

from typing import Any

from actp.acp.fields import Field, InvalidAnswer
from actp.acp.questions import Permission, Question
from actp.acp.shapes import Json, sequence, string
from actp.doors.chat.markup import show


def render(question: Question) -> str:
    return show("permission" if isinstance(question, Permission) else "form", question)


def read_answer(question: Question, button: str, inputs: Json) -> Json:
    """The JSON-RPC result. `inputs` has a list for each field's position. Raises InvalidAnswer."""
    if isinstance(question, Permission):
        options = {str(position): option for position, option in enumerate(question.options)}
        return question.select(options.get(button))
    if button != "accept":
        return question.decline()
    values = {
        field.name: _read_field(field, sequence(inputs.get(str(position))))
        for position, field in enumerate(question.fields)
    }
    return question.accept(values)


def _read_field(field: Field, submitted: list[object]) -> Any:
    """`submitted` holds the typed text, or the positions of the picked choices."""
    if not any(submitted):
        if field.required:
            raise InvalidAnswer(f"“{field.title}” needs a valid answer.")
        return None
    if field.choices:
        positions = range(len(field.choices))
        return field.pick(position for position in positions if str(position) in submitted)
    return field.parse(string(submitted[0]))
