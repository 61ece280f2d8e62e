"""What `diff`, `take` and `undo` share."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from actp.checkout.records import Outcome
from actp.cli._common import say
from actp.client import lookup
from actp.client.here import commands, reports
from actp.client.here.service import CopyService
from actp.client.target import resolve, split_optional_agent
from actp.client.text import one_line
from actp.config.copies import is_name_of_job
from actp.config.remotes import saved_remotes
from actp.errors import ActpError


def connected_to(
    address: str | None, connection: Mapping[str, Any]
) -> AbstractContextManager[CopyService]:
    """`address` is SERVER or HOST.AGENT@SERVER. With one saved remote, it may be empty."""
    agent, server = split_optional_agent(address or _only_remote(connection["config"]))
    return commands.connected(resolve(server, **connection), agent, say)


def _only_remote(config: str | None) -> str:
    remotes = saved_remotes(config)
    if len(remotes) != 1:
        raise ActpError("name the server, as in `actp copies devbox` or `actp take COPY@devbox`.")
    return next(iter(remotes))


@contextmanager
def reaching(name: str, connection: Mapping[str, Any]) -> Iterator[tuple[CopyService, str]]:
    """The server that has the session, and the session's whole id or its copy's name."""
    copy, _, address = name.partition("@")
    if is_name_of_job(copy):
        with connected_to(address, connection) as service:
            yield service, copy
        return
    found = lookup.locate(name, connection, needs_link=True)
    with commands.connected(found.target, found.session["agent"], say) as service:
        yield service, found.session["id"]


def report(outcome: Outcome) -> int:
    """Changed files go to stdout. Returns the exit status: 1 if any change was not made."""
    for path in outcome.changed:
        print(one_line(path))
    for words in reports.for_user(outcome):
        say(words)
    return 1 if outcome.conflicts or outcome.refused or outcome.incomplete else 0
