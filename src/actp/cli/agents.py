"""`actp agents`: what a server offers to this token."""

from typing import Any

import click

from actp.cli._common import note, print_table, target_options
from actp.client.offers import Offer, fetch_offers
from actp.config.remotes import saved_remotes
from actp.errors import ActpError
from actp.system.shell import command_line


@click.command()
@click.argument("server", required=False)
@target_options
def command(server: str | None, **connection: Any) -> None:
    """List the agents and workspaces that a server offers.

    SERVER is a saved remote's name or a URL. With one saved remote, it can be left out.
    An agent's status is ready, auth_required, unavailable or unknown. A * marks the workspace in
    which sessions start by default.
    """
    server = server or _only_remote(connection["config"])
    offers = fetch_offers(server, **connection)
    flags = _as_flags(connection)
    rows = [
        (
            offer.id,
            _status(offer),
            _workspaces(offer),
            command_line(["actp", f"{offer.id}@{server}", *flags]),
        )
        for offer in offers
    ]
    print_table(("AGENT", "STATUS", "WORKSPACES", "BRIDGE COMMAND"), rows)
    if not offers:
        note("This token may use no agent. Check `actp token list` on the server's machine.")


def _only_remote(config: str | None) -> str:
    names = list(saved_remotes(config))
    if len(names) == 1:
        return names[0]
    known = f"Saved: {', '.join(names)}." if names else "`actp remote add` saves one."
    raise ActpError(f"which server? Use `actp agents SERVER`. {known}")


def _as_flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif value:
            flags += [flag, value]
    return flags


def _workspaces(offer: Offer) -> str:
    """A star marks the default one."""
    names = [f"{each.name}*" if each.default else each.name for each in offer.workspaces or []]
    return ", ".join(names) or "-"


def _status(offer: Offer) -> str:
    # Agents name their login methods even when logged in, so a ready one's hint would mislead.
    detail = "" if offer.status == "ready" else offer.error or offer.auth_hint
    return f"{offer.status} ({detail})" if detail else offer.status
