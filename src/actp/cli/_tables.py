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
    print_rows(
        ["LINK", "AGENT", "TOKEN", "CLIENT", "STATE", "FOR", "BACKLOG"],
        (
            [
                *(link[key] for key in ("id", "agent", "token", "client")),
                link["state"] + (", turn running" if link["running"] else ""),
                age(link["since"]),
                link["backlogBytes"] and f"{link['backlogBytes'] / 1024:,.1f} KB",
            ]
            for link in links
        ),
    )


def print_sessions(sessions: list[Row], among: list[Row]) -> None:
    """Ids are cut short, but never so short that one could mean another of `among`."""
    width = SHORT_ID_CHARACTERS
    ids = {session["id"] for session in among}
    while len({session_id[:width] for session_id in ids}) < len(ids):
        width += 1
    user = ["user"] if any("user" in session for session in sessions) else []
    print_rows(
        [
            "SESSION",
            "AGENT",
            *map(str.upper, user),
            "STATE",
            "CLIENTS",
            "UPDATED",
            "FOLDER",
            "TITLE",
        ],
        (
            [
                session["id"][:width],
                *(session.get(key) for key in ("agent", *user, "state", "watchers")),
                f"{age(session['updatedAt'])} ago",
                session["cwd"],
                _shorten(session["title"] or ""),
            ]
            for session in sessions
        ),
    )


def age(since: float) -> str:
    seconds = max(0, int(time.time() - since))
    return next(
        (f"{seconds // size}{unit}" for unit, size in _UNITS if seconds >= size), f"{seconds}s"
    )


def _shorten(title: str) -> str:
    return title if len(title) <= TITLE_CHARACTERS else title[: TITLE_CHARACTERS - 3] + "..."
