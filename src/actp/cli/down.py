"""`actp down`: stop the server on a host that `actp up` set up."""

import sys

import click

from actp.cli._common import config_option
from actp.client.text import one_line
from actp.errors import ActpError


@click.command()
@click.argument("name")
@click.option("--purge", is_flag=True, help="Also remove what `actp up` put there, and the remote.")
@click.option("--yes", is_flag=True, help="With --purge: do not ask first.")
@config_option
def command(name: str, purge: bool, yes: bool, config: str | None) -> None:
    """Stop the server and the agents on a host that `up` set up."""
    from actp.hosts.setup import down, saved_address
    from actp.net.ssh_login import at_terminal

    saved_address(name, config)  # a wrong name is refused before the question
    if purge and not yes:
        _confirm(name)
    stopped = down(name, purge=purge, config=config, terminal=at_terminal())
    state = "Stopped the server" if stopped.was_running else "No server was running"
    click.echo(f"{state} on {name}.")
    if purge:
        click.echo(f"Removed actp from it, and the remote {name} from this machine.")
        click.echo(
            one_line(
                f"Your sessions, agents and any settings of your own are still in {stopped.kept} "
                "there. Delete that folder if you do not want them."
            )
        )
    else:
        click.echo(f"Its sessions are kept, and go on after `actp up {name}`.")


def _confirm(name: str) -> None:
    if not sys.stdin.isatty():
        raise ActpError("--purge asks first, and there is no terminal. To go ahead, add --yes.")
    question = (
        f"This stops the agents on {name}, and removes the programs and every laptop's token that "
        "`actp up` put there. Sessions are kept. Go ahead?"
    )
    if not click.confirm(question, err=True):
        raise ActpError("nothing was changed")
