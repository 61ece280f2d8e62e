"""`actp stop`: stop the server and its agents. Sessions are kept."""

import click

from actp.cli._common import config_option
from actp.client.admin import Admin


@click.command("stop")
@config_option
def command(config: str | None) -> None:
    """Stop the server on this machine, and its agents."""
    Admin.find(config).stop()
    click.echo("Stopped. Sessions are kept, and go on after the next `actp serve`.")
