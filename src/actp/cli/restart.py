"""`actp restart`: replace the server, and keep its agents."""

import click

from actp.cli._common import config_option
from actp.client.admin import Admin


@click.command("restart")
@config_option
def command(config: str | None) -> None:
    """Restart the server on this machine. Running turns go on.

    It returns once the server serves again. If a new server could not start, it says why and
    leaves this one running.
    """
    admin = Admin.find(config)
    admin.restart()
    status = admin.status()
    click.echo(f"Restarted: actp {status['version']} at {status['url']}")
