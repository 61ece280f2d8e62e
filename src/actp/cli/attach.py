from typing import Any

import click

from actp.cli._common import connection_of, target_options
from actp.cli._session_flags import add_saved_flags, session_flags, take_session_options
from actp.client.target import resolve, split_address
from actp.errors import ActpError
from actp.wire.forwarding import parse_kinds


@click.command("attach")
@click.argument("address", metavar="SESSION|AGENT@SERVER")
@click.argument("session", required=False)
@click.option("--new", is_flag=True, help="Start a new session.")
@click.option("--here", is_flag=True, help="Work on the current folder, through a copy.")
@click.option("--cwd", metavar="FOLDER", help="Join or start a session in this folder.")
@click.option("--name", metavar="NAME", help="What other clients and the server call this one.")
@click.option("--offer-env", metavar="NAME", multiple=True, help="Give the agent this variable.")
@click.option(
    "--forward", metavar="KINDS", multiple=True, help="Forward any of mcp, ports and ssh-agent."
)
@click.option(
    "--mcp-config",
    metavar="FILE",
    multiple=True,
    help="Run this file's MCP servers here. Repeatable.",
)
@session_flags
@target_options
def command(address: str, session: str | None, new: bool, **flags: Any) -> None:
    """Follow a session, answer its questions and send it prompts.

    SESSION is an id, the start of one, or a --title. Alone, it is looked for on every saved remote
    and on this machine. With only AGENT@SERVER you get a session that needs an answer. If there is
    none, a running one; otherwise the newest. Leaving does not stop the turn.
    """
    if "@" not in address and (session or new):
        raise ActpError(f"{address!r} is not AGENT@SERVER, as in `actp attach claude@workstation`.")
    if new and session:
        raise ActpError("give a SESSION or --new, not both.")
    if "@" in address:
        agent, server = split_address(address)
    else:
        agent, server, session = _find(address, flags)
    saved = add_saved_flags(flags, server, agent, ["session"] if session else [])
    target = resolve(server, offer_env=flags["offer_env"], **connection_of(flags))
    target.connect_ahead()
    from actp.client.attach import run_attach
    from actp.client.link import LinkOptions

    setup = take_session_options(flags, saved)
    options = LinkOptions(
        name=flags["name"],
        cwd=flags["cwd"],
        here=flags["here"],
        forward=parse_kinds(flags["forward"]),
        mcp_configs=flags["mcp_config"],
    )
    raise SystemExit(run_attach(target, agent, session, options.in_terminal(), setup, new=new))


def _find(name: str, flags: dict[str, Any]) -> tuple[str, str, str]:
    """The session's agent, server and id."""
    from actp.client.lookup import locate

    try:
        found = locate(name, connection_of(flags), needs_link=True)
    except ActpError as error:
        raise ActpError(f"{error} To name an agent, use `actp attach AGENT@SERVER`.") from None
    return found.session["agent"], found.server, found.session["id"]
