"""`actp usage`: turns, tokens and cost."""

from typing import Any
from urllib.parse import urlencode

import click

from actp.cli import _tables
from actp.cli._common import print_table, say, target_options
from actp.client import api
from actp.client.target import Target, resolve
from actp.config.remotes import saved_remotes
from actp.config.values import parse_duration
from actp.errors import ActpError

_LABELS = {"user": ["user"], "agent": ["agent"], "session": ["session", "agent", "user"]}
_COUNTS = {
    "TURNS": "turns",
    "INPUT": "inputTokens",
    "OUTPUT": "outputTokens",
    "CACHED": "cachedTokens",
    "TOKENS": "totalTokens",
}


def _duration(text: str) -> str:
    parse_duration(text)
    return text


@click.command("usage")
@click.argument("server", required=False)
@click.option(
    "--by", type=click.Choice(list(_LABELS)), default="user", help="Print a row for each of these."
)
@click.option("--since", type=_duration, metavar="DURATION", help="Only the last 12h or 30d, say.")
@_tables.json_option
@target_options
def command(
    server: str | None, by: str, since: str | None, as_json: bool, **connection: Any
) -> None:
    """Show the turns, tokens and cost that agents have reported.

    Without SERVER you get every user's on this machine's server; if none runs here, your own on
    the only saved remote.
    """
    target = resolve(server, **connection) if server else _default_target(connection)
    query = {"by": by} | ({"since": since} if since else {})
    report = api.get_json(target, f"/api/v1/usage?{urlencode(query)}", "usage")
    if offline := report.get("offline"):
        say(f"Left out, since they are offline: {', '.join(offline)}")
    if as_json:
        _tables.print_json(report)
        return
    if not report["usage"]:
        when = f"in the last {since}" if since else "yet"
        click.echo(
            f"No turns {when} on the hosts that answered." if offline else f"No turns {when}."
        )
        return
    labels = _LABELS[by]
    rows = report["usage"]
    if len(rows) > 1:
        rows.append(report["total"] | {labels[0]: "(total)"})
    headers = [*map(str.upper, labels), *_COUNTS, "COST"]
    print_table(headers, (_cells(row, labels) for row in rows))


def _default_target(connection: dict[str, Any]) -> Target:
    """This machine's server, or else the only saved remote."""
    from actp.client.admin import Admin, NoServer

    try:
        admin = Admin.find(connection["config"])
        admin.status()
    except NoServer as error:
        names = list(saved_remotes(connection["config"]))
        if len(names) == 1:
            return resolve(names[0], **connection)
        saved = f" (saved: {', '.join(names)})" if names else ""
        raise ActpError(f"{error} For another machine, use `actp usage SERVER`{saved}.") from None
    return admin.target


def _cells(row: _tables.Row, labels: list[str]) -> list[str]:
    counts = [f"{row[name]:,}" for name in _COUNTS.values()]
    costs = [f"{amount:,.4f} {currency}" for currency, amount in row["cost"].items()]
    return [*(row.get(label, "") for label in labels), *counts, " + ".join(costs) or "-"]
