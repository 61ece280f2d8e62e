"""A tool call's change to a file, as the lines of a unified diff."""

import re
from difflib import Match, SequenceMatcher
from itertools import accumulate

from msgspec import Struct

from actp.acp.shapes import Json, mapping, objects, string

# An agent chooses the texts, and the server compares them. Past these limits a diff is coarser.
MAX_COMPARED_LINE_PAIRS = 25_000_000
MAX_MATCHING_STEPS = 500_000

ONLY_LINE_ENDS = "\\ Only the line endings change"

_LINE_END = re.compile(r"\r?\n")


class Diff(Struct):
    """A change to a file: both versions (`old` is None for a new file), or a ready `patch`."""

    path: str = ""
    old: str | None = None
    new: str = ""
    patch: str = ""

    @property
    def lines(self) -> list[str]:
        if self.patch:
            return _split(self.patch)
        old = _split(self.old or "")
        new = _split(self.new)
        if old == new:
            return [] if self.new == (self.old or "") else [ONLY_LINE_ENDS]
        if len(old) * len(new) > MAX_COMPARED_LINE_PAIRS:
            return _single_hunk(old, new)
        return _hunks(old, new)


def read_diff(item: Json) -> Diff:
    paths = [string(change.get("path")) for change in objects(item.get("changes"))]  # ACP v2
    return Diff(
        path=string(item.get("path")) or ", ".join(paths),
        old=item["oldText"] if isinstance(item.get("oldText"), str) else None,
        new=string(item.get("newText")),
        patch=string(mapping(item.get("patch")).get("text")),
    )


def _split(text: str) -> list[str]:
    """Not `splitlines`: to that, a form feed in place of a newline would be no change."""
    lines = _LINE_END.split(text)
    return lines if lines[-1] else lines[:-1]


class _BoundedMatcher(SequenceMatcher[str]):
    """Finds no more matches once its steps are used up. Unbounded, its time is cubic."""

    b2j: dict[str, list[int]]

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        steps = (1 + len(self.b2j.get(line, ())) for line in old)  # its candidates in `new`
        self._steps_before = list(accumulate(steps, initial=0))  # each line of `old`
        self._steps_left = MAX_MATCHING_STEPS

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        steps = self._steps_before[-1 if ahi is None else ahi] - self._steps_before[alo]
        if steps > self._steps_left:
            return Match(alo, blo, 0)
        self._steps_left -= steps
        return super().find_longest_match(alo, ahi, blo, bhi)


def _hunks(old: list[str], new: list[str]) -> list[str]:
    lines = []
    for hunk in _BoundedMatcher(old, new).get_grouped_opcodes():
        _, old_start, _, new_start, _ = hunk[0]
        _, _, old_end, _, new_end = hunk[-1]
        lines.append(f"@@ -{_range(old_start, old_end)} +{_range(new_start, new_end)} @@")
        for kind, old_start, old_end, new_start, new_end in hunk:
            if kind == "equal":
                lines += [f" {line}" for line in old[old_start:old_end]]
            else:
                lines += _replacement(old[old_start:old_end], new[new_start:new_end])
    return lines


def _range(start: int, end: int) -> str:
    if start == end:
        return f"{start},0"
    return str(end) if end - start == 1 else f"{start + 1},{end - start}"


def _single_hunk(old: list[str], new: list[str]) -> list[str]:
    """From the first difference to the last."""
    head = _common_prefix_length(old, new)
    tail = _common_prefix_length(old[head:][::-1], new[head:][::-1])
    removed = old[head : len(old) - tail]
    added = new[head : len(new) - tail]
    header = f"@@ -{head + 1},{len(removed)} +{head + 1},{len(added)} @@"
    return [header, *_replacement(removed, added)]


def _replacement(removed: list[str], added: list[str]) -> list[str]:
    return [*(f"-{line}" for line in removed), *(f"+{line}" for line in added)]


def _common_prefix_length(first: list[str], second: list[str]) -> int:
    different = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(different, min(len(first), len(second)))
