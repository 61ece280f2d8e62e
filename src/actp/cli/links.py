"""`actp links`: list the server's clients, or end one's link."""

import click

from actp.cli import _tables
from actp.cli._common import config_option
from actp.client.admin import Admin
from actp.errors import ActpError


@click.group("links", invoke_without_command=True)
@_tables.json_option
@config_option
@click.pass_context
def command(context: click.Context, as_json: bool, config: str | None) -> None:
    """List the clients of the server on this machine, or end one's link."""
    context.obj = config
    if context.invoked_subcommand:
        return
    links = Admin.find(config).status()["links"]
    if as_json:
        _tables.print_json({"links": links})
    elif links:
        _tables.print_links(links)
    else:
        click.echo("No client is connected.")


@command.command()
@click.argument("link_id", metavar="ID")
@config_option
@click.pass_obj
def end(group_config: str | None, link_id: str, config: str | None) -> None:
    """End the link whose id starts with ID. Its token still works."""
    admin = Admin.find(config or group_config)
    ids = [link["id"] for link in admin.status()["links"]]
    found = [each for each in ids if link_id and each.startswith(link_id)]
    if len(found) != 1:
        count = f"{len(found)} links start" if found else "no link starts"
        raise ActpError(f"{count} with {link_id!r}. `actp links` lists their ids.")
    admin.end_link(found[0])
    click.echo(f"Ended link {found[0]}.")
