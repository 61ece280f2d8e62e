import logging

import click

from actp.cli._common import config_option, note


@click.command()
@click.option("--dashboard", is_flag=True, help="Serve the dashboard too, and print its link.")
@config_option
def command(dashboard: bool, config: str | None) -> None:
    """Run the server on this machine."""
    from actp.config.settings import load_settings
    from actp.server.app import serve

    log_to_stderr()
    settings = load_settings(config)
    if dashboard:
        _add_dashboard(config, set_up=settings.server is not None)
    serve(settings)


def _add_dashboard(config: str | None, *, set_up: bool) -> None:
    from actp.cli.dashboard import show_until_interrupted
    from actp.desktop.machine import Machine
    from actp.desktop.web import Dashboard

    dashboard = Dashboard(Machine(config))
    if not set_up:
        note("No server is set up yet. The dashboard sets one up, and starts it.")
        show_until_interrupted(dashboard, no_open=True)
    click.echo(dashboard.new_link())


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("actp").setLevel(logging.INFO)
    # aiohttp would log the headers of a malformed request, and so its token.
    logging.getLogger("aiohttp.server").addFilter(_is_not_bad_request)
    logging.raiseExceptions = False  # a full disk is reported once, by the journal


def _is_not_bad_request(record: logging.LogRecord) -> bool:
    from aiohttp.http import HttpProcessingError

    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
