"""One field of an agent's form: its choices, and the rules that its schema sets for a value."""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property
from typing import Any

from actp.acp.shapes import Json, mapping, number, objects, sequence, string
from actp.errors import ActpError

# The agent wrote the pattern, and the server checks it. One past these limits is not checked.
MAX_PATTERN_CHARACTERS = 2000
MAX_PATTERN_EXPANSION = 200_000  # its length, times all its minimum repeat counts
PATTERN_SECONDS = 0.02

_LIMITS = {
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} of them",
    "maxItems": "at most {} of them",
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "more than {}",
    "exclusiveMaximum": "less than {}",
}


class InvalidAnswer(ActpError):
    """A value breaks a rule of its field. The message names the field and the rule."""


@dataclass(frozen=True)
class Choice:
    value: Any
    title: str
    description: str = ""


@dataclass
class Field:
    """`parse`, `pick` and `check` each return a valid value, or raise InvalidAnswer."""

    name: str
    schema: Json
    required: bool = False

    @property
    def title(self) -> str:
        return string(self.schema.get("title")) or self.name

    @property
    def description(self) -> str:
        return string(self.schema.get("description"))

    @property
    def type(self) -> str:
        return string(self.schema.get("type")) or "string"

    @property
    def is_list(self) -> bool:
        return self.type == "array"

    @property
    def format(self) -> str:
        return string(self.schema.get("format"))

    @property
    def is_secret(self) -> bool:
        """Whether its value must be neither shown nor stored."""
        marked = mapping(mapping(self.schema.get("_meta")).get("codex")).get("isSecret") is True
        return marked or self.format == "password" or self.schema.get("writeOnly") is True

    @property
    def rules(self) -> str:
        """Its limits in words, to show before anything is typed."""
        limits = ((words, number(self.schema.get(key))) for key, words in _LIMITS.items())
        found = [words.format(limit) for words, limit in limits if limit is not None]
        if self.format in _FORMATS:
            found.append(_FORMATS[self.format][1])
        if pattern := string(self.schema.get("pattern")):
            found.append(f"matching {pattern}")
        if self.is_list and not self.choices:
            found.append("separated by commas")
        words = ", ".join(found)
        return words[:1].upper() + words[1:]

    def describe(self, value: object) -> str:
        """An answer in the form's own words."""
        if isinstance(value, list) and self.is_list:
            return ", ".join(map(self._item.describe, value))
        return next((each.title for each in self.choices if each.value == value), str(value))

    @property
    def default(self) -> Any:
        return self.schema.get("default")

    @property
    def defaults(self) -> list[Any]:
        """The default as a list, whatever the field's type."""
        if self.default is None:
            return []
        return self.default if isinstance(self.default, list) else [self.default]

    @cached_property
    def choices(self) -> list[Choice]:
        """What can be picked. A field without choices is typed in."""
        if self.is_list:
            return self._item.choices
        if self.type == "boolean":
            return [Choice(True, "Yes"), Choice(False, "No")]
        if values := sequence(self.schema.get("enum")):
            names = sequence(self.schema.get("enumNames"))
            titles = names if len(names) == len(values) else values
            return [Choice(value, str(title)) for value, title in zip(values, titles, strict=True)]
        options = objects(self.schema.get("oneOf") or self.schema.get("anyOf"))
        return [_titled_choice(option) for option in options if "const" in option]

    @cached_property
    def _item(self) -> "Field":
        """The field that each element of a list must satisfy."""
        schema = mapping(self.schema.get("items")) | {"title": self.title}
        if schema.get("type") == "array":
            del schema["type"]
        return Field(self.name, schema)

    def parse(self, text: str) -> Any:
        """The value that was typed. A list's elements are separated by commas."""
        if self.is_list:
            words = filter(None, (word.strip() for word in text.split(",")))
            return self.check([self._item.parse(word) for word in words])
        value: Any = text
        with suppress(ValueError):  # `check` then says which type it should be
            if self.type == "integer":
                value = int(text)
            elif self.type == "number":
                value = float(text)
        return self.check(value)

    def pick(self, positions: Iterable[int]) -> Any:
        """The value of the choices at these positions, which count from 0."""
        distinct = list(dict.fromkeys(positions))
        if not all(0 <= position < len(self.choices) for position in distinct):
            raise self._invalid("must be one of its choices")
        values = [self.choices[position].value for position in distinct]
        if self.is_list:
            return self.check(values)
        if len(values) != 1:
            raise self._invalid("takes one choice")
        return self.check(values[0])

    def check(self, value: Any) -> Any:
        """None stands for no answer."""
        if value is None or value == []:
            if self.required:
                raise self._invalid("needs an answer")
            return None
        if self.is_list:
            self._check_list(value)
        elif self.choices:
            if value not in [choice.value for choice in self.choices]:
                raise self._invalid("must be one of its choices")
        elif self.type in ("integer", "number"):
            self._check_number(value)
        else:
            self._check_text(value)
        return value

    def _check_list(self, value: object) -> None:
        if not isinstance(value, list):
            raise self._invalid("must be a list")
        self._check_range(len(value), "minItems", "maxItems", "must have {} items")
        for element in value:
            self._item.check(element)
        if self.schema.get("uniqueItems") is True and len(set(map(repr, value))) < len(value):
            raise self._invalid("must not repeat an item")

    def _check_number(self, value: object) -> None:
        amount = number(value)
        if self.type == "integer" and not isinstance(amount, int):
            raise self._invalid("must be a whole number")
        if amount is None or (isinstance(amount, float) and not math.isfinite(amount)):
            raise self._invalid("must be a number")
        self._check_range(amount, "minimum", "maximum", "must be {}")
        above = number(self.schema.get("exclusiveMinimum"))
        if above is not None and amount <= above:
            raise self._invalid(f"must be more than {above}")
        below = number(self.schema.get("exclusiveMaximum"))
        if below is not None and amount >= below:
            raise self._invalid(f"must be less than {below}")

    def _check_text(self, value: object) -> None:
        if not isinstance(value, str):
            raise self._invalid("must be text")
        self._check_range(len(value), "minLength", "maxLength", "must have {} characters")
        if known := _FORMATS.get(self.format):
            is_valid, example = known
            if not is_valid(value):
                raise self._invalid(f"must be {example}")
        pattern = string(self.schema.get("pattern"))
        if pattern and _breaks_pattern(value, pattern):
            raise self._invalid(f"must match the pattern {pattern}")

    def _check_range(self, amount: float, low_key: str, high_key: str, rule: str) -> None:
        low = number(self.schema.get(low_key))
        if low is not None and amount < low:
            raise self._invalid(rule.format(f"at least {low}"))
        high = number(self.schema.get(high_key))
        if high is not None and amount > high:
            raise self._invalid(rule.format(f"at most {high}"))

    def _invalid(self, rule: str) -> InvalidAnswer:
        return InvalidAnswer(f"“{self.title}” {rule}.")


def read_fields(schema: Json) -> list[Field]:
    required = {string(name) for name in sequence(schema.get("required"))}
    properties = mapping(schema.get("properties"))
    return [Field(name, mapping(entry), name in required) for name, entry in properties.items()]


def describe_answer(request: Json, result: Json) -> str:
    """What a form was answered with, a line for each field. Secrets are left out."""
    if result.get("action") != "accept":
        return "Declined" if result.get("action") == "decline" else "Not answered"
    content = mapping(result.get("content"))
    lines = [
        f"{field.title}: {'(hidden)' if field.is_secret else field.describe(content[field.name])}"
        for field in read_fields(mapping(request.get("requestedSchema")))
        if content.get(field.name) is not None
    ]
    return "\n".join(lines) or "Accepted"


def _titled_choice(option: Json) -> Choice:
    title = string(option.get("title")) or str(option["const"])
    return Choice(option["const"], title, string(option.get("description")))


def _breaks_pattern(text: str, pattern: str) -> bool:
    """False also for a pattern that is malformed or too costly: the agent has the last word."""
    import regex  # unlike `re`, it can give up, and it reads JavaScript's syntax

    if len(pattern) > MAX_PATTERN_CHARACTERS:
        return False
    repeats = (max(1, int(count)) for count in re.findall(r"\{([0-9]+)", pattern))
    if len(pattern) * math.prod(repeats) > MAX_PATTERN_EXPANSION and _nests_repeats(pattern):
        return False
    # In JavaScript, \d and \w are ASCII. The flag would narrow \p{...} too.
    flags = 0 if "\\p{" in pattern.lower() else regex.ASCII
    try:
        return regex.search(pattern, text, flags, timeout=PATTERN_SECONDS) is None
    except (regex.error, TimeoutError, RecursionError, OverflowError, ValueError):
        return False


def _nests_repeats(pattern: str) -> bool:
    """Whether its repeat counts may multiply, or one is large by itself."""
    return re.search(r"\)\s*\{|\{[0-9]{4}|\(\?[a-z]*x", pattern) is not None


def _is_email(text: str) -> bool:
    return re.fullmatch(r"[^@\s]+@[^@\s]+", text) is not None


def _is_uri(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]*:\S+", text) is not None


def _is_date(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def _is_date_time(text: str) -> bool:
    if not re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", text.upper()):
        return False
    try:
        datetime.fromisoformat(text.upper())
    except ValueError:
        return False
    return True


_FORMATS: dict[str, tuple[Callable[[str], bool], str]] = {
    "email": (_is_email, "an email address"),
    "uri": (_is_uri, "an address such as https://example.com"),
    "date": (_is_date, "a date such as 2030-01-31"),
    "date-time": (_is_date_time, "a date and time such as 2030-01-31T09:30:00Z"),
}
