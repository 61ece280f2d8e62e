from typing import Any

import click

from actp.cli._common import target_options
from actp.client.login import log_in
from actp.client.target import resolve, split_address


@click.command("login")
@click.argument("address", metavar="AGENT@SERVER")
@target_options
def command(address: str, **target_flags: Any) -> None:
    """Log an agent in on its server, from here.

    It shows the agent's own link, and passes on the code that you paste.
    """
    agent, server = split_address(address)
    log_in(resolve(server, **target_flags), agent)
