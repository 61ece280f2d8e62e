"""`actp fleet`: the hosts of a fleet."""

import click

from actp.cli import _tables
from actp.cli._common import note, print_table
from actp.cli._fleet import fleet_options
from actp.config.schema import Nats
from actp.errors import ActpError


@click.group()
def command() -> None:
    """Show and manage the hosts of a fleet."""


@command.command()
@_tables.json_option
@fleet_options(required=True)
def status(as_json: bool, fleet: Nats) -> None:
    """List the hosts and their load."""
    from actp.fleet import admin

    hosts = admin.status(fleet)
    if as_json:
        _tables.print_json({"hosts": hosts})
    elif hosts:
        print_table(
            ("HOST", "STATE", "USERS", "LINKS", "TURNS", "VERSION", "AGENTS"), map(_row, hosts)
        )
    else:
        click.echo("No host has joined. Set `server.fleet` on one, and restart its server.")


@command.command()
@fleet_options(required=True)
def replicate(fleet: Nats) -> None:
    """Keep the fleet's records on three nodes of a NATS cluster."""
    from actp.fleet import admin

    if not admin.replicate(fleet):
        raise ActpError(
            "NATS is no cluster, or has fewer than three nodes up. Start more, and try again."
        )
    note("The fleet's records are now kept on three nodes.")


def _row(host: _tables.Row) -> list[object]:
    state = "online" if host["online"] else "offline"
    if host["drained"]:
        state += ", drained"
    return [
        host["name"],
        state,
        *(host.get(key, "-") for key in ("users", "links", "turns", "version")),
        ",".join(host.get("agents", ())) or "-",
    ]


@command.command()
@click.argument("host")
@click.option("--undo", is_flag=True, help="Let it take new users again.")
@fleet_options(required=True)
def drain(host: str, undo: bool, fleet: Nats) -> None:
    """Give a host no new users. Its present users stay."""
    from actp.fleet import admin

    users = admin.drain(fleet, host, not undo)
    note(f"{host} takes new users." if undo else f"{host} takes no new users.")
    if users and not undo:
        note(f"These keep it until `actp fleet move USER HOST`: {', '.join(users)}")


@command.command()
@click.argument("user")
@click.argument("host")
@fleet_options(required=True)
def move(user: str, host: str, fleet: Nats) -> None:
    """Send a user's new links to another host. Files and sessions stay behind."""
    from actp.fleet import admin

    agents = admin.move(fleet, user, host)
    named = f" for: {', '.join(agents)}" if agents else ""
    note(f"{user} now keeps {host}{named}. Files and sessions have not moved.")


@command.command()
@click.argument("host")
@fleet_options(required=True)
def remove(host: str, fleet: Nats) -> None:
    """Forget an offline host, which frees its name."""
    from actp.fleet import admin

    admin.remove(fleet, host)
    note(f"Removed {host}. Users who keep it need `actp fleet move`, or a new host of that name.")
