"""`actp service`: have the system start the server at login."""

import time

import click

from actp.cli._common import config_option, note
from actp.cli.serve import check_start
from actp.client.admin import Admin
from actp.client.starting import find_server
from actp.config import last_run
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
    """Start the server now and at every login.

    It keeps your present PATH and ACTP_HOME. Run this again after you change them or move actp.
    """
    settings = load_settings(config)
    service = for_this_system(settings.path, settings.require_server().log_dir)
    old = find_server(settings)
    if old and not service.installed:
        raise ActpError("a server is already running. Run `actp stop`, then install the service.")
    try:
        check_start(settings)
    except ActpError as error:
        raise ActpError(f"nothing was changed, because a server could not start: {error}") from None
    last_run.forget_failure(settings.path)
    service.install()
    click.echo(f"Installed {service.path}")
    url = _wait_for_new_server(settings, old, service.advice)
    click.echo(f"The server is running at {url}\n{service.advice}")


def _wait_for_new_server(settings: Settings, old: Admin | None, advice: str) -> str:
    """The system reports success once it has started a program, even one that fails at once."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while True:
        new = find_server(settings)
        if new and (old is None or new.started_at != old.started_at):
            return new.url
        if reason := last_run.failure(settings.path):
            raise ActpError(f"the service is installed, but its server did not start: {reason}")
        if time.monotonic() > deadline:
            raise ActpError(f"the service is installed, but no server started. {advice}")
        time.sleep(POLL_SECONDS)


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
        settings, _ = last_run.load_despite_mistakes(config)
        if admin := find_server(settings):
            admin.stop()
    except ActpError as error:
        note(f"Agents may run for 10 more minutes: {error}")
    service.uninstall()
    click.echo(f"Removed {service.path}. Settings and sessions are kept.")
