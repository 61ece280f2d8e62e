from typing import Any

import click

from actp.cli._common import target_options
from actp.client.target import resolve
from actp.errors import ActpError
from actp.wire.forwarding import parse_kinds


@click.command("attach")
@click.argument("address", metavar="AGENT@SERVER")
@click.argument("session", required=False)
@click.option("--new", is_flag=True, help="Start a new session.")
@click.option("--cwd", metavar="FOLDER", help="Join or start a session in this folder.")
@click.option("--name", metavar="NAME", help="What other clients and the server call this one.")
@click.option("--offer-env", metavar="NAME", multiple=True, help="Give the agent this variable.")
@click.option("--forward", metavar="KINDS", multiple=True, help="Any of mcp, ports and ssh-agent.")
@target_options
def command(
    address: str,
    session: str | None,
    new: bool,
    cwd: str | None,
    name: str | None,
    forward: tuple[str, ...],
    **target_flags: Any,
) -> None:
    """Follow a session, answer its questions and send it prompts.

    SESSION is an id, or the start of one. Without it you get a session that needs an answer.
    If there is none, a running one; otherwise the newest. Leaving does not stop the turn.
    """
    agent, _, server = address.partition("@")
    if not agent or not server:
        raise ActpError(f"{address!r} is not AGENT@SERVER, as in `actp attach claude@workstation`.")
    if new and session:
        raise ActpError("give a SESSION or --new, not both.")
    target = resolve(server, **target_flags)
    target.connect_ahead()
    from actp.client.attach import run_attach
    from actp.client.link import LinkOptions

    options = LinkOptions(name=name, cwd=cwd, forward=parse_kinds(forward))
    status = run_attach(target, agent, session, options, new=new)
    raise SystemExit(status)
