"""The list that `actp sessions` prints, and its filters."""

from typing import NamedTuple

import click

from actp.cli import _tables
from actp.client.lookup import Found, Survey
from actp.client.sessions import Session, list_sessions, offline_hosts
from actp.client.target import Target
from actp.errors import ActpError

MAX_PAGE = 1000  # the largest `limit` that a server takes
STATES = ("waiting", "running", "idle", "stopped")


class Filters(NamedTuple):
    agent: str | None = None
    states: tuple[str, ...] = ()
    search: str | None = None
    limit: int | None = None

    def check(self) -> None:
        for state in self.states:
            if state not in STATES:
                raise ActpError(f"there is no state {state!r}. Choose from: {', '.join(STATES)}.")

    def fetch(self, target: Target) -> list[Session]:
        only_live = self.states and "stopped" not in self.states
        server_can_limit = (
            self.limit and self.limit <= MAX_PAGE and not (self.states or self.search)
        )
        listed = list_sessions(
            target,
            self.agent,
            live="true" if only_live else None,
            limit=self.limit if server_can_limit else None,
        )
        return list(filter(self._matches, listed))[: self.limit]

    def _matches(self, session: Session) -> bool:
        if self.states and session["state"] not in self.states:
            return False
        return (self.search or "").casefold() in f"{session['title']}\n{session['cwd']}".casefold()


def print_list(survey: Survey, filters: Filters, as_json: bool, *, name_servers: bool) -> None:
    """A table is printed as soon as it is there. A slow server's sessions follow in another."""
    filters.check()
    everything: list[Session] = []
    for batch in survey.ask(filters.fetch):
        rows = _newest_first([_row(found, name_servers) for found in survey.unseen(batch)])
        if rows and not as_json:
            if everything:
                click.echo()
            _tables.print_sessions(rows, everything + rows)
        everything += rows
    if as_json:
        _tables.print_json({"sessions": _newest_first(everything)})
    elif not everything:
        click.echo(_describe_empty(survey, filters))


def _describe_empty(survey: Survey, filters: Filters) -> str:
    if filters != Filters():
        return "No session matches."
    if survey.left_out or offline_hosts:
        return "No sessions on the servers that answered."
    return "No sessions yet."


def _row(found: Found, name_server: bool) -> Session:
    return found.session | {"server": found.server} if name_server else found.session


def _newest_first(rows: list[Session]) -> list[Session]:
    return sorted(rows, key=lambda row: row["updatedAt"], reverse=True)
