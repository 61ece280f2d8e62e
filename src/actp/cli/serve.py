import logging

import click

from actp.cli._common import config_option


@click.command()
@config_option
def command(config: str | None) -> None:
    """Run the server on this machine."""
    from actp.config.settings import load_settings
    from actp.server.app import serve

    log_to_stderr()
    serve(load_settings(config))


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("actp").setLevel(logging.INFO)
    # aiohttp would log the headers of a malformed request, and so its token.
    logging.getLogger("aiohttp.server").addFilter(_is_not_bad_request)
    logging.raiseExceptions = False  # a full disk is reported once, by the journal


def _is_not_bad_request(record: logging.LogRecord) -> bool:
    from aiohttp.http import HttpProcessingError

    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
