"""`actp version`: print actp's version."""

import click

from actp import __version__


@click.command()
def command() -> None:
    """Print actp's version."""
    click.echo(f"actp {__version__}")
