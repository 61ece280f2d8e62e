"""The names that actp makes up for workspaces, agents and tokens."""

import re
from collections.abc import Container

LONGEST_NAME_CHARS = 48


def short_name(text: str, fallback: str) -> str:
    """A name that needs no quoting in a URL, a shell or AGENT@SERVER."""
    return re.sub(r"[^a-z0-9_]+", "-", text.lower())[:LONGEST_NAME_CHARS].strip("-_") or fallback


def unused_name(name: str, taken: Container[str]) -> str:
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}-{number}"
    return candidate
