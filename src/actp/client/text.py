"""Makes other people's text safe to show in a terminal."""

import sys

_CONTROLS = [*range(0x09), *range(0x0B, 0x20), *range(0x7F, 0xA0)]
# These reorder what follows them, so a command could be made to read as another.
_DIRECTION_OVERRIDES = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_LONE_SURROGATES = range(0xD800, 0xE000)
_SAFE: dict[int, str | None] = {
    **dict.fromkeys(_CONTROLS + _DIRECTION_OVERRIDES),
    **dict.fromkeys(_LONE_SURROGATES, "\ufffd"),
}


def plain(text: str) -> str:
    """Drop every control character but newline and tab.

    It works a character at a time, so a sequence that is split over two chunks is harmless too.
    """
    return text.translate(_SAFE)


def one_line(text: str) -> str:
    """Like `plain`, for a title or a table cell, which must not start lines of its own."""
    return " ".join(plain(text).split())


def warn(text: str) -> None:
    """Print one line of actp's own to stderr."""
    print(f"actp: {one_line(text)}", file=sys.stderr, flush=True)
