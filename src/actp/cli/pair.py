"""`actp pair`: a QR code that opens the chat page on a phone."""

import io
import sys
import time
from urllib.parse import urlencode

import click
import segno

from actp.cli._common import config_option, note
from actp.client import api
from actp.client.admin import Admin
from actp.wire.jsontext import value

QUIET_ZONE_MODULES = 2
WHITE_ON_BLACK = "\x1b[97;40m"  # whatever the terminal's theme: a camera wants dark on light


@click.command()
@click.option("--token", default="", metavar="NAME", help="Whose sessions and rights it gets.")
@config_option
def command(token: str, config: str | None) -> None:
    """Show a QR code that pairs a phone with this server."""
    server = Admin.find(config).target
    offer = value(api.request(server, "POST", "/pair?" + urlencode({"token": token})))
    if sys.stderr.isatty():
        _draw(offer["url"])
    click.echo(offer["url"])
    minutes = round((offer["expiresAt"] - time.time()) / 60)
    note(f"Open this on the phone. It works once, within {minutes} minutes.")
    note(f"In a page that is on the home screen, type this code instead: {offer['code']}")
    note(f"The phone can then do all that token {offer['token']} can.")
    if offer["warning"]:
        note(f"\n{offer['warning']}")


def _draw(url: str) -> None:
    drawing = io.StringIO()
    segno.make_qr(url).terminal(drawing, border=QUIET_ZONE_MODULES, compact=True)
    for line in drawing.getvalue().splitlines():
        note(f"{WHITE_ON_BLACK}{line}\x1b[0m")
