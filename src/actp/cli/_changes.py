"""What `diff`, `take` and `undo` share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from actp.checkout.records import Outcome
from actp.cli._common import note
from actp.client import lookup
from actp.client.here import commands, reports
from actp.client.here.service import CopyService
from actp.client.text import one_line


def say(words: str) -> None:
    note(one_line(words))


@contextmanager
def reaching(name: str, connection: Mapping[str, Any]) -> Iterator[tuple[CopyService, str]]:
    """The server that has the session, and the session's whole id."""
    found = lookup.locate(name, connection, needs_link=True)
    with commands.connected(found.target, found.session["agent"], say) as service:
        yield service, found.session["id"]


def report(outcome: Outcome) -> int:
    """Changed files go to stdout. Returns the exit status: 1 if any change was not made."""
    for path in outcome.changed:
        print(one_line(path))
    for words in reports.for_user(outcome):
        say(words)
    return 1 if outcome.conflicts or outcome.refused else 0
