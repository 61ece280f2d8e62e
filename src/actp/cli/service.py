"""`actp service`: have the system start the server at login."""

import time

import click

from actp.cli._common import config_option, note
from actp.client.admin import Admin, NoServer
from actp.config.home import in_home, settings_path
from actp.config.settings import Settings, load_settings
from actp.errors import ActpError
from actp.system.service import for_this_system

START_TIMEOUT_SECONDS = 20
POLL_SECONDS = 0.05


@click.group()
def command() -> None:
    """Run the server in the background, from every login."""


@command.command()
@config_option
def install(config: str | None) -> None:
    """Start the server now and at every login."""
    settings = load_settings(config)
    service = for_this_system(settings.path, settings.require_server().log_dir)
    if not service.installed and _running_at(settings):
        raise ActpError("a server is already running. Run `actp stop`, then install the service.")
    service.install()
    click.echo(f"Installed {service.path}")
    # The system reports success once it has started a program, even one that fails at once.
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while not (url := _running_at(settings)):
        if time.monotonic() > deadline:
            raise ActpError(f"the service is installed, but no server started. {service.advice}")
        time.sleep(POLL_SECONDS)
    click.echo(f"The server is running at {url}\n{service.advice}")


@command.command()
@config_option
def uninstall(config: str | None) -> None:
    """Stop the server and its agents, and no longer start it."""
    service = for_this_system(settings_path(config), in_home("logs"))
    if not service.installed:
        click.echo("No service is installed.")
        return
    try:
        # The system would stop the server alone, and its agents would wait for the next one.
        if admin := _running(load_settings(config)):
            admin.stop()
    except ActpError as error:
        note(f"Agents may run for 10 more minutes: {error}")
    service.uninstall()
    click.echo(f"Removed {service.path}. Settings and sessions are kept.")


def _running(settings: Settings) -> Admin | None:
    try:
        return Admin(settings)
    except NoServer:
        return None


def _running_at(settings: Settings) -> str | None:
    try:
        return str(admin.status()["url"]) if (admin := _running(settings)) else None
    except ActpError:
        return None
