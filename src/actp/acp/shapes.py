"""Reads decoded JSON that may not follow the schema. A value of the wrong type reads as empty."""

from typing import Any

Json = dict[str, Any]


def string(value: object) -> str:
    return value if isinstance(value, str) else ""


def number(value: object) -> float | None:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def sequence(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def objects(value: object) -> list[Json]:
    return [item for item in sequence(value) if isinstance(item, dict)]
