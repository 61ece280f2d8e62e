from contextlib import suppress
from typing import Any

import click

from actp.cli._common import target_options
from actp.client.forwarding.fixed import forward, parse_wanted
from actp.client.target import resolve, split_optional_agent
from actp.client.text import warn


@click.command("forward")
@click.argument("server")
@click.argument("ports", metavar="[LOCAL:]REMOTE...", nargs=-1, required=True)
@target_options
def command(server: str, ports: tuple[str, ...], **target_flags: Any) -> None:
    """Forward ports of the server to this machine, until Ctrl-C.

    Behind a gateway, write AGENT@SERVER to get the host of that agent.
    """
    wanted = list(map(parse_wanted, ports))
    agent, name = split_optional_agent(server)
    target = resolve(name, **target_flags)
    with suppress(KeyboardInterrupt):
        forward(target, agent, wanted, click.echo, warn)
