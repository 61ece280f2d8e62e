"""`actp sessions`: list sessions, or show, cancel or remove one."""

import json
import time
from typing import Any

import click

from actp.cli import _tables
from actp.cli._common import target_options
from actp.cli._session_list import Filters, print_list
from actp.client import api
from actp.client.lookup import Survey, locate
from actp.client.sessions import Session, list_sessions, session_path
from actp.client.target import Target
from actp.client.text import one_line
from actp.errors import ActpError, Refused
from actp.wire.jsontext import text

CANCEL_TIMEOUT_SECONDS = 15  # the server replaces an agent that ignores the request sooner
REMOVE_SECONDS = 300  # a job's copy goes with it
POLL_SECONDS = 0.1


@click.command("sessions")
@click.argument("words", nargs=-1, metavar="[SERVER] [show|cancel|rm ID]")
@click.option("--agent", metavar="NAME", help="List only this agent's sessions.")
@click.option("--state", metavar="STATE", multiple=True, help="Only in this state. Repeatable.")
@click.option("--search", metavar="TEXT", help="Only with this text in the title or the folder.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only each server's newest N.")
@_tables.json_option
@target_options
def command(
    words: tuple[str, ...],
    agent: str | None,
    state: tuple[str, ...],
    search: str | None,
    limit: int | None,
    as_json: bool,
    **connection: Any,
) -> None:
    """List sessions, or show, cancel or remove one.

    \b
    show ID     print its transcript; the agent is not started
    cancel ID   stop its running turn, or its job
    rm ID       delete it and its transcript from the server

    ID is a session's id, the start of one, or its --title. Without SERVER you get your sessions on
    every saved remote, and every user's on this machine's server.
    """
    server, action, name = _parse(list(words))
    filters = Filters(agent, state, search, limit)
    if not action:
        print_list(Survey.of(server, connection), filters, as_json, name_servers=not server)
        return
    if filters != Filters():
        raise ActpError(
            f"--agent, --state, --search and --limit are for the list, not for {action}."
        )
    found = locate(name, connection, server=server)
    _ACTIONS[action](found.target, found.session, as_json)


def _parse(words: list[str]) -> tuple[str | None, str | None, str]:
    """The action may stand before or after the server."""
    action = next((word for word in words[:2] if word in _ACTIONS), None)
    name = ""
    if action:
        if words[-1] == action:
            raise ActpError(f"which session? Use `actp sessions [SERVER] {action} ID`.")
        words.remove(action)
        name = words.pop()
    if len(words) > 1:
        raise ActpError("use `actp sessions [SERVER] [show|cancel|rm ID]`.")
    server = words[0] if words else None
    return server, action, name


def _show(target: Target, session: Session, as_json: bool) -> None:
    from actp.cli._transcript import print_transcript

    transcript = api.request(target, "GET", session_path(session) + "/transcript")
    print_transcript(session, transcript, as_json)


def _cancel(target: Target, session: Session, as_json: bool) -> None:
    result = json.loads(api.request(target, "POST", session_path(session) + "/cancel"))
    if result["cancelled"]:
        _wait_until_cancelled(target, session)
    if as_json:
        _tables.print_json(result)
    elif not result["cancelled"]:
        click.echo("No turn was running.")
    else:
        click.echo("Cancelled the job." if session.get("job") else "Cancelled the turn.")


def _wait_until_cancelled(target: Target, session: Session) -> None:
    """The server only passes the request on, and an agent may ignore it."""
    deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
    while _is_working(target, session):
        if time.monotonic() > deadline:
            raise ActpError(
                f"the agent was told to cancel, but after {CANCEL_TIMEOUT_SECONDS} s a turn is "
                "still running in that session. It may be a prompt that was queued behind it."
            )
        time.sleep(POLL_SECONDS)


def _is_working(target: Target, session: Session) -> bool:
    return any(
        listed["id"] == session["id"] and listed["state"] in ("running", "waiting")
        for listed in list_sessions(target, session["agent"], prefix=session["id"])
    )


def _remove(target: Target, session: Session, as_json: bool) -> None:
    try:
        answer = api.request(target, "DELETE", session_path(session), timeout=REMOVE_SECONDS)
    except Refused as refusal:
        if refusal.code != "session_busy":
            raise
        raise ActpError("that session is at work. Use `cancel` on it first.") from None
    kept = text(answer, "keptCopy")
    if as_json:
        _tables.print_json({"removed": session["id"]} | ({"keptCopy": kept} if kept else {}))
        return
    click.echo(f"Removed session {one_line(session['id'])}.")
    if kept:
        click.echo(
            f"Its copy stays, since it is in use or has work that was never taken. To get that, "
            f"run `actp take {one_line(kept)}@SERVER`. To lose it, "
            f"run `actp copies SERVER --remove {one_line(kept)} --force`."
        )


_ACTIONS = {"show": _show, "cancel": _cancel, "rm": _remove}
