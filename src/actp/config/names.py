"""The names that actp makes up for workspaces, agents and tokens."""

import os
import re
import unicodedata
from collections.abc import Container

LONGEST_NAME_CHARS = 48


def short_name(text: str, fallback: str) -> str:
    """A name that needs no quoting in a URL, a shell or AGENT@SERVER."""
    return re.sub(r"[^a-z0-9_]+", "-", text.lower())[:LONGEST_NAME_CHARS].strip("-_") or fallback


def workspace_name(folder: str) -> str:
    """A name after the folder's own, with the letters of any script and their accents."""
    text = unicodedata.normalize("NFC", os.path.basename(folder)).lower()
    spaced = "".join(char if _is_word_character(char) else " " for char in text)
    return "-".join(spaced.split())[:LONGEST_NAME_CHARS].strip("-_") or "workspace"


def is_plain_name(text: str, punctuation: str = "-.") -> bool:
    """Whether it holds only letters, digits, `_` and, after its start, `punctuation`."""
    if not text or text[0] in punctuation:
        return False
    return all(_is_word_character(char) or char in punctuation for char in text)


def _is_word_character(char: str) -> bool:
    return char == "_" or unicodedata.category(char)[0] in "LMN"  # \w leaves out the marks


def unused_name(name: str, taken: Container[str]) -> str:
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}-{number}"
    return candidate
