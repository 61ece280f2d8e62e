"""`actp dashboard`: set actp up and watch it, in a browser."""

import time
from typing import TYPE_CHECKING, NoReturn

import click

from actp.cli._common import config_option, note

if TYPE_CHECKING:
    from actp.desktop.web import Dashboard

no_open_option = click.option("--no-open", is_flag=True, help="Do not open a browser.")


@click.command()
@no_open_option
@config_option
def command(no_open: bool, config: str | None) -> None:
    """Set actp up and watch it, in a browser."""
    from actp.desktop.machine import Machine
    from actp.desktop.web import Dashboard

    show_until_interrupted(Dashboard(Machine(config)), no_open)


def show_until_interrupted(dashboard: "Dashboard", no_open: bool) -> NoReturn:
    from actp.system.program import open_browser

    click.echo(dashboard.new_link())
    note("This link works once. Ctrl-C closes the dashboard, and leaves a server running.")
    if not no_open:
        open_browser(dashboard.new_link())
    while True:
        time.sleep(3600)  # unlike a lock's wait, this takes Ctrl-C on Windows too
