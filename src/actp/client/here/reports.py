"""What happened to files, in words. Names and reasons may be the server's, so each is one line."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from actp.checkout.records import Conflict, Outcome
from actp.client.text import one_line

NAMED_FILES = 8  # in one sentence
NAMED_REASONS = 6
NAME_CHARACTERS = 200
FIRST_PROGRESS_SECONDS = 1.0
PROGRESS_SECONDS = 5.0
_STASH = re.compile(r"refs/actp/stash(-[0-9a-f]{10})?")


def names(paths: Iterable[str]) -> str:
    listed = sorted(paths)
    shown = ", ".join(_code(path[:NAME_CHARACTERS]) for path in listed[:NAMED_FILES])
    more = len(listed) - NAMED_FILES
    return f"{shown} and {more:,} more" if more > 0 else shown


def _code(words: str) -> str:
    return f"`{one_line(words).replace('`', '')}`"


def for_user(outcome: Outcome) -> list[str]:
    told = [_conflict(conflict) for conflict in outcome.conflicts[:NAMED_FILES]]
    if rest := outcome.conflicts[NAMED_FILES:]:
        told.append(f"You also keep your own {names(conflict.path for conflict in rest)}.")
    told += _by_reason("Not copied", outcome.left_out)
    told += _by_reason("Not brought back", outcome.refused)
    if outcome.waiting:
        told.append(one_line(outcome.waiting))
    if outcome.fast_forwarded:
        told.append(
            f"Your branch now has the agent's commits, up to {outcome.fast_forwarded[:10]}."
        )
    stashes = [ref for ref in outcome.refs if _STASH.fullmatch(ref)]
    if refs := [ref for ref in outcome.refs if ref not in stashes]:
        told.append(f"Your branch was not moved. The agent's commits are on {names(refs)}.")
    told += [f"The agent stashed edits. `git stash apply {ref}` restores them." for ref in stashes]
    return told


def _conflict(conflict: Conflict) -> str:
    start = f"Conflict in {names([conflict.path])}: your version stays."
    if conflict.saved:
        return f"{start} The other is saved as {_code(conflict.saved)}."
    return start if conflict.agent else f"{start} It would have been deleted."


def _by_reason(heading: str, reasons: Mapping[str, str]) -> list[str]:
    grouped = defaultdict(list)
    for path, reason in reasons.items():
        grouped[one_line(reason[:NAME_CHARACTERS].encode(errors="replace").decode())].append(path)
    groups = list(grouped.items())
    told = [f"{heading}: {names(paths)} ({reason})." for reason, paths in groups[:NAMED_REASONS]]
    if rest := [path for _, paths in groups[NAMED_REASONS:] for path in paths]:
        told.append(f"{heading}, for other reasons: {names(rest)}.")
    return told


def for_agent(conflicts: list[Conflict]) -> str:
    if not conflicts:
        return ""
    kept = [
        f"`git show {conflict.agent.oid}` prints your {names([conflict.path])}."
        for conflict in conflicts[:NAMED_FILES]
        if conflict.agent
    ]
    return (
        f"The user changed {names(conflict.path for conflict in conflicts)} while you did. "
        f"The user's version was kept, so read it again before you go on. {' '.join(kept)}"
    )


def undone(outcome: Outcome) -> str:
    effect = "again, which restored" if outcome.redone else "and reversed"
    return (
        f"The user ran `actp undo` {effect} the last change to {names(outcome.changed)}. "
        "Read those files again before you go on."
    )


class TransferProgress:
    """Reports a transfer that is not over at once."""

    def __init__(self, what: str, say: Callable[[str], None]) -> None:
        self._what = what
        self._say = say
        self._due = time.monotonic() + FIRST_PROGRESS_SECONDS

    def __call__(self, sent: int, total: int) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + PROGRESS_SECONDS
            self._say(f"{self._what}: {sent / 1e6:,.1f} of {total / 1e6:,.1f} MB.")
