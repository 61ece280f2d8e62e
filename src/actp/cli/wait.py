"""`actp wait`: wait for sessions' work to end, and tell what came of it."""

import time
from concurrent import futures
from functools import partial
from typing import Any

import click

from actp.cli import _tables
from actp.cli._common import note, target_options
from actp.client import jobs, lookup
from actp.client.admin import Admin
from actp.client.sessions import Session
from actp.client.target import Target
from actp.client.text import one_line, plain, warn
from actp.config.values import parse_duration
from actp.errors import ActpError, Refused
from actp.system.threads import in_thread

EXIT_TIMEOUT = 124  # as `timeout` does
LEAST_SECONDS = 2.0  # for the first answer, however short the timeout
WAKE_SECONDS = 0.5  # Windows runs signal handlers only between waits
SHOWN_OUTPUT_LINES = 15  # of a check that failed


@click.command("wait")
@click.argument("names", nargs=-1, required=True, metavar="ID...")
@click.option("--timeout", metavar="DURATION", help="Give up after this long, such as 90s or 2h.")
@_tables.json_option
@target_options
def command(names: tuple[str, ...], timeout: str | None, as_json: bool, **connection: Any) -> int:
    """Wait for jobs, and print each one's outcome, answer, check and size of diff.

    Those that pass come first. It exits with 0 if every job ended normally and passed, with 124
    after a timeout, and otherwise with 1. ID may be a --title, for the jobs of its last run.
    """
    limit = _seconds(timeout)
    found = [each for name in names for each in lookup.locate_all(name, connection, thorough=True)]
    distinct = {(each.session["agent"], each.session["id"]): each for each in found}
    waiters = [_Waiter(each, connection) for each in distinct.values()]
    _wait_for(waiters, limit)
    results = sorted((waiter.latest for waiter in waiters), key=_rank)
    if as_json:
        _tables.print_json({"sessions": results})
    else:
        click.echo("\n\n".join(map(_describe, results)))
    if not all(map(jobs.has_ended, results)):
        note("actp: the time is up; the jobs go on.")
        return EXIT_TIMEOUT
    return 0 if all(result["outcome"] == "done" for result in results) else 1


def _seconds(written: str | None) -> float:
    if written is None:
        return float("inf")
    try:
        return parse_duration(f"{written}s" if written.replace(".", "", 1).isdigit() else written)
    except (ValueError, ActpError) as error:
        raise ActpError(f"--timeout: {error}") from None


class _Waiter:
    """Follows one session, on a thread of its own."""

    def __init__(self, found: lookup.Found, connection: dict[str, Any]) -> None:
        self.latest = found.session | {"server": found.server}
        self.first_answer: futures.Future[None] = futures.Future()
        self._found = found
        self._connection = connection
        self._short_id = one_line(found.session["id"][: _tables.SHORT_ID_CHARACTERS])
        self.end = in_thread(self._follow)

    def _follow(self) -> None:
        try:
            jobs.follow(self._reach, self.latest, self._changed, self._lost)
        except Refused as refusal:
            self._changed(self.latest | {"outcome": "failed", "error": str(refusal)})

    def _reach(self) -> Target:
        if self._found.server == lookup.THIS_MACHINE:
            return Admin.find(self._connection["config"]).target
        return self._found.target

    def _changed(self, session: Session) -> None:
        is_news = not self.first_answer.done() or self.latest.get("outcome") != "needs_you"
        if is_news and session["outcome"] == "needs_you":
            note(f"{self._short_id} has a question; answer it with `actp attach {self._short_id}`")
        self.latest = session | {"server": self._found.server}
        if not self.first_answer.done():
            self.first_answer.set_result(None)

    def _lost(self, error: ActpError) -> None:
        warn(f"still waiting for {self._short_id}, but {error}")


def _wait_for(waiters: list[_Waiter], limit: float) -> None:
    deadline = time.monotonic() + limit
    futures.wait([waiter.first_answer for waiter in waiters], LEAST_SECONDS)
    wait = partial(futures.wait, [waiter.end for waiter in waiters])
    while wait(min(WAKE_SECONDS, max(0, deadline - time.monotonic()))).not_done:
        if time.monotonic() >= deadline:
            return
    for waiter in waiters:
        waiter.end.result()


def _rank(session: Session) -> int:
    ended = jobs.has_ended(session)
    return jobs.ENDINGS.index(session.get("outcome")) if ended else len(jobs.ENDINGS)


def _describe(session: Session) -> str:
    facts = [(session.get("outcome") or "never prompted").replace("_", " ")]
    check = session.get("check")
    if check and check["passed"]:
        facts.append("check passed")
    if (session.get("turns") or 0) > 1:
        facts.append(f"{session['turns']} turns")
    if changes := session.get("changes"):
        facts.append(_size(changes))
    if cost := session.get("cost"):
        facts.append(f"{cost['amount']:,.2f} {cost['currency']}")
    where = "" if session["server"] == lookup.THIS_MACHINE else f"@{session['server']}"
    heading = "  ".join(map(one_line, (session["id"], session["agent"] + where, ", ".join(facts))))
    details = (session.get("answer") or "").splitlines()
    if error := session.get("error"):
        if where:
            error = jobs.with_login_advice(error, session["agent"] + where)
        details += f"error: {error}".splitlines()
    if check and not check["passed"]:
        how = "ran out of time" if check["exitCode"] is None else f"exit code {check['exitCode']}"
        details.append(f"$ {check['command']}  ({how})")
        details += check["output"].splitlines()[-SHOWN_OUTPUT_LINES:]
    return "\n".join([heading, *(f"  {plain(line)}".rstrip() for line in details)])


def _size(changes: dict[str, int]) -> str:
    if not changes["files"]:
        return "no changes"
    files = "1 file" if changes["files"] == 1 else f"{changes['files']:,} files"
    return f"{files}, +{changes['added']:,} -{changes['removed']:,}"
