"""`actp serve`: run the server."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import click

from actp.cli._common import config_option, note
from actp.config.home import settings_path
from actp.errors import ActpError

if TYPE_CHECKING:
    from actp.config.schema import Settings
    from actp.server.feature import Feature


@click.command()
@click.option("--dashboard", is_flag=True, help="Serve the dashboard too, and print its link.")
@click.option("--check", is_flag=True, help="Only check that a server could start or restart.")
@click.option("--detach", is_flag=True, help="Start it in the background, to outlast this login.")
@config_option
def command(dashboard: bool, check: bool, detach: bool, config: str | None) -> None:
    """Run the server on this machine.

    It logs to stderr, and prints `listening on URL` once it is ready. Only one server can use a
    state_dir. --check tries the settings, the tokens, the state folder, the journal's version, the
    TLS files, the address and the fleet's login files, and exits 1 with the reason.

    \b
    Ctrl-C    stops the server and its agents
    SIGTERM   stops the server; its agents wait 10 minutes for the next one
    SIGHUP    reads the settings and tokens again at once
    """
    if detach:
        if dashboard or check:
            raise ActpError("--detach goes with neither --dashboard nor --check")
        _detach(config)
        return
    from actp.config import last_run
    from actp.config.settings import load_settings
    from actp.features import make_features
    from actp.server.app import serve

    if check:
        check_start(load_settings(config))
        click.echo("A server can start with these settings.")
        return
    log_to_stderr()
    try:
        settings = load_settings(config)
        extras = [_start_dashboard(config, set_up=settings.server is not None)] if dashboard else []
        serve(settings, lambda server: [*make_features(server), *extras])
    except (ActpError, OSError) as error:
        # For `actp restart` and `actp service install`, which cannot see this stderr.
        last_run.record_failure(settings_path(config), str(error))
        raise


def _detach(config: str | None) -> None:
    from actp.client import starting
    from actp.config.settings import load_settings
    from actp.system import logout

    settings = load_settings(config)
    was_running = starting.find_server(settings)
    server = was_running or starting.ensure_running(settings)
    state = "was already running" if was_running else "is running"
    click.echo(f"The server {state} at {server.url}, as process {server.pid}.")
    if not was_running:
        note(f"Its log is {starting.log_path(settings)}. `actp stop` stops it.")
        if warning := logout.warning():
            note(f"Warning: {warning}")


def check_start(settings: "Settings") -> None:
    """Raises ActpError if a server could not start, or replace the one that runs."""
    from actp.client.admin import Admin, NoServer
    from actp.server import preflight

    server = settings.require_server()
    try:
        running = Admin(settings)
    except NoServer:
        running = None
    if running and running.state_dir != server.state_dir:
        raise ActpError(
            f"state_dir has changed, and the sessions are in {running.state_dir}. Run `actp stop`, "
            "move that folder if you want to keep them, and start the server again."
        )
    replaced = preflight.Running(running.pid, urlsplit(running.url).port) if running else None
    preflight.check(server, replaced)
    if server.fleet:
        from actp.fleet.bus import check_settings

        check_settings(server.fleet)


def _start_dashboard(config: str | None, *, set_up: bool) -> "Feature":
    """The feature prints its link once the server listens: a failed start would leave it dead."""
    from actp.cli.dashboard import show_until_interrupted
    from actp.desktop.machine import Machine
    from actp.desktop.web import Dashboard
    from actp.server.feature import Feature

    dashboard = Dashboard(Machine(config))
    if not set_up:
        note("No server is set up yet. The dashboard sets one up, and starts it.")
        show_until_interrupted(dashboard, no_open=True)

    @asynccontextmanager
    async def announce() -> AsyncIterator[None]:
        click.echo(dashboard.new_link())
        yield

    return Feature(running=announce)


def log_to_stderr() -> None:
    from actp.server.logs import RepeatLimit

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger().handlers[0].addFilter(RepeatLimit())
    logging.getLogger("actp").setLevel(logging.INFO)
    # aiohttp would log the headers of a malformed request, and so its token.
    logging.getLogger("aiohttp.server").addFilter(_is_not_bad_request)
    logging.raiseExceptions = False  # a full disk is reported once, by the journal


def _is_not_bad_request(record: logging.LogRecord) -> bool:
    from aiohttp.http import HttpProcessingError

    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
