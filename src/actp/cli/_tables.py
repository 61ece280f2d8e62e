"""The tables that `status`, `links` and `sessions` share."""

import json
import time
from collections.abc import Iterable, Sequence
from typing import Any

import click

from actp.cli._common import print_table

Row = dict[str, Any]

SHORT_ID_CHARACTERS = 8
TITLE_CHARACTERS = 48
_UNITS = (("d", 86400), ("h", 3600), ("m", 60))

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_rows(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print_table(headers, ([cell or "-" for cell in row] for row in rows))


def print_links(links: list[Row]) -> None:
    headers = ["LINK", "AGENT", "TOKEN", "CLIENT", "STATE", "FOR", "BACKLOG"]
    print_rows(headers, map(_link_row, links))


def _link_row(link: Row) -> list[object]:
    state = f"{link['state']}, turn running" if link["running"] else link["state"]
    backlog = f"{link['backlogBytes'] / 1024:,.1f} KB" if link["backlogBytes"] else ""
    since = age(link["since"])
    return [link["id"], link["agent"], link["token"], link["client"], state, since, backlog]


def print_sessions(sessions: list[Row], among: list[Row]) -> None:
    """Ids are cut short, but never so short that one could mean another of `among`."""
    width = _unambiguous_width({session["id"] for session in among})
    headers = ["SESSION", "AGENT", "USER", "STATE", "CLIENTS", "UPDATED", "FOLDER", "TITLE"]
    if any(session.get("outcome") for session in sessions):
        headers.insert(headers.index("CLIENTS"), "OUTCOME")
    if any("server" in session for session in sessions):
        headers.insert(headers.index("USER"), "SERVER")
    if not any("user" in session for session in sessions):
        headers.remove("USER")
    rows = [_session_cells(session, width) for session in sessions]
    print_rows(headers, ([row[header] for header in headers] for row in rows))


def _unambiguous_width(ids: set[str]) -> int:
    width = SHORT_ID_CHARACTERS
    while len({session_id[:width] for session_id in ids}) < len(ids):
        width += 1
    return width


def _session_cells(session: Row, id_width: int) -> Row:
    return {
        "SESSION": session["id"][:id_width],
        "AGENT": session.get("agent"),
        "SERVER": session.get("server"),
        "USER": session.get("user"),
        "STATE": session.get("state"),
        "OUTCOME": (session.get("outcome") or "").replace("_", " "),
        "CLIENTS": session.get("watchers"),
        "UPDATED": f"{age(session['updatedAt'])} ago",
        "FOLDER": session["cwd"],
        "TITLE": _shorten(session["title"] or ""),
    }


def age(since: float) -> str:
    seconds = max(0, int(time.time() - since))
    for unit, unit_seconds in _UNITS:
        if seconds >= unit_seconds:
            return f"{seconds // unit_seconds}{unit}"
    return f"{seconds}s"


def _shorten(title: str) -> str:
    return title if len(title) <= TITLE_CHARACTERS else title[: TITLE_CHARACTERS - 3] + "..."
