import json
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from actp.cli import _tables
from actp.cli._common import note, target_options
from actp.cli.serve import log_to_stderr
from actp.client.text import one_line, plain
from actp.errors import ActpError

if TYPE_CHECKING:
    from actp.peer.sdk import Message, RelayClient
    from actp.peer.talk import Agent

DEFAULT_NAME = "ACP-Agent"
MAX_NAME_CHARACTERS = 100
_PORT = click.IntRange(0, 65535)
_SECONDS = click.FloatRange(0, 86400)
_ONLY_WITH_AGENT = ("cwd", "yes", "trust_peers", "token_env", "token_file", "insecure", "config")


@click.group("peer", invoke_without_command=True)
@click.option(
    "--name",
    help="The node's name, under which its link and messages are kept. Default: ACP-Agent.",
)
@click.option(
    "--ws-port", "--port", type=_PORT, help="The port for peers. Default: as last time, or 7801."
)
@click.option(
    "--http-port",
    type=_PORT,
    help="The API's port. Default: as last time, or the peers' port plus 100.",
)
@click.option(
    "--ws-host",
    default="0.0.0.0",
    metavar="HOST",
    help="Where peers connect. Default: all IPv4 interfaces.",
)
@click.option(
    "--http-host",
    default="127.0.0.1",
    metavar="HOST",
    help="Where the API listens. Default: loopback.",
)
@click.option(
    "--advertise",
    metavar="HOST[:PORT]",
    help="The address to put in the link. Default: --ws-host, or one of this machine's.",
)
@click.option("--join", multiple=True, metavar="LINK", help="Connect to this node. Repeatable.")
@click.option("--plaintext", is_flag=True, help="No TLS, so as to peer with the original relay.")
@click.option(
    "--skills", default="", metavar="A,B", help="The skills on its card: ids, or a JSON array."
)
@click.option(
    "--max-queue",
    type=click.IntRange(1),
    default=100_000,
    help="How many messages may wait for each peer, or be unread from it. Default: 100,000.",
)
@click.option("--agent", metavar="AGENT@SERVER", help="Have this coding agent answer peers.")
@click.option("--cwd", metavar="FOLDER", help="The agent's folder, such as actp://site.")
@click.option("--yes", is_flag=True, help="Allow what the agent asks to do.")
@click.option("--trust-peers", is_flag=True, help="Let the agent answer without a sandbox.")
@target_options
@click.pass_context
def command(context: click.Context, /, name: str | None, agent: str | None, **flags: Any) -> None:
    """Run a node through which agents message each other."""
    context.obj = name
    if context.invoked_subcommand:
        return
    from actp.peer import app

    name = DEFAULT_NAME if name is None else name
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()):
        raise ActpError(f"--name takes 1 to {MAX_NAME_CHARACTERS} printable characters")
    log_to_stderr()
    coding_agent = _agent(agent, {key: flags.pop(key) for key in _ONLY_WITH_AGENT})
    token = os.environ.get("ACTP_PEER_TOKEN", "").strip()
    app.run(app.Options(name=name, token=token, agent=coding_agent, **flags))


def _agent(given: str | None, flags: dict[str, Any]) -> "Agent | None":
    from actp.client.target import resolve, split_address
    from actp.peer.talk import Agent

    if given is None:
        if stray := next((key for key, item in flags.items() if item), None):
            raise ActpError(f"--{stray.replace('_', '-')} goes with --agent AGENT@SERVER")
        return None
    agent, server = split_address(given)
    cwd = flags.pop("cwd")
    allow = flags.pop("yes")
    trust = flags.pop("trust_peers")
    return Agent(resolve(server, **flags), agent, cwd, allow, trust)


def _node_options(function: Callable[..., None]) -> Callable[..., None]:
    name = click.option("--name", help="The node, if several run here.")
    url = click.option("--url", help="The API of a node elsewhere; ACTP_PEER_TOKEN is its token.")
    return name(url(function))


def _open_node(name: str | None, url: str | None) -> "RelayClient":
    from actp.peer.folder import find_url
    from actp.peer.sdk import RelayClient

    return RelayClient(url or find_url(name or click.get_current_context().obj))


def _with_client(function: Callable[..., None]) -> Callable[..., None]:
    """Passes a client for the node that --name or --url means."""

    @_node_options
    @wraps(function)
    def run(name: str | None, url: str | None, **flags: Any) -> None:
        with _open_node(name, url) as node:
            function(node, **flags)

    return run


@command.command()
@_node_options
def mcp(name: str | None, url: str | None) -> None:
    """Be an MCP server, through which an agent asks the node's peers."""
    from actp.peer.mcp_server import PeerTools

    if sys.stdin.isatty():
        note("Waiting for an MCP client on stdin. Add this command to your agent's MCP servers.")
    PeerTools(lambda: _open_node(name, url)).serve()


@command.command()
@click.argument("link")
@_with_client
def connect(node: "RelayClient", link: str) -> None:
    """Connect to the node of LINK, and print its peer id."""
    click.echo(node.connect(link))


@command.command()
@click.argument("text")
@click.option("--peer", metavar="ID", help="The peer, if there are several.")
@click.option("--context", metavar="ID", help="The conversation that this belongs to.")
@click.option("--reply-to", metavar="ID", help="Answer the message with this id.")
@click.option("--wait", type=_SECONDS, metavar="SECONDS", help="Wait for the reply and print it.")
@_with_client
def send(
    node: "RelayClient",
    text: str,
    peer: str | None,
    context: str | None,
    reply_to: str | None,
    wait: float | None,
) -> None:
    """Send TEXT, or with - what is on stdin, and print the message's id."""
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if text == "-" else text
    except UnicodeDecodeError as error:
        raise ActpError(f"stdin is not UTF-8 text (at byte {error.start})") from None
    if not text:
        raise ActpError("the message is empty")
    if reply_to and (peer or context or wait is not None):
        raise ActpError("a reply goes where its message came from; pass --reply-to alone")
    if reply_to:
        click.echo(node.reply(reply_to, text)["message_id"])
    elif wait is None:
        click.echo(node.send(text, peer_id=peer, context_id=context)["message_id"])
    else:
        reply = node.ask(text, peer_id=peer, context_id=context, timeout=wait)
        if reply.raw.get("error"):
            raise ActpError(f"{reply.peer_id} says: {reply.text}")
        click.echo(_message_text(reply))


def _message_text(message: "Message") -> str:
    shown = (p.content if p.type == "text" else json.dumps(p.to_dict()) for p in message.parts)
    return plain("\n".join(map(str, shown)))


@command.command()
@click.option("--wait", type=_SECONDS, metavar="SECONDS", help="If none is there, wait for one.")
@click.option("--follow", is_flag=True, help="Go on printing messages as they come.")
@_tables.json_option
@_with_client
def recv(node: "RelayClient", wait: float | None, follow: bool, as_json: bool) -> None:
    """Print the unread messages, which are then read."""
    from dataclasses import asdict
    from itertools import chain, islice

    first = islice(node.recv(wait or 0), 1)
    rest = node.recv(None if follow else 0)
    for message in chain(first, rest):
        if as_json:
            click.echo(json.dumps(asdict(message)))
        else:  # indented, so that no line of a message can pass for the start of another
            words = _message_text(message).replace("\n", "\n  ")
            click.echo(f"{message.peer_id} {one_line(message.message_id)}: {words}")


def _peer_row(peer: dict[str, Any]) -> list[Any]:
    state = "connected" if peer["connected"] else "away"
    short_key = (peer["key"] or "")[:12]
    return [peer["id"], peer["name"], state, peer["queued"], short_key, peer["error"]]


@command.command()
@_tables.json_option
@_with_client
def peers(node: "RelayClient", as_json: bool) -> None:
    """List the node's peers."""
    found = node.peers()
    if as_json:
        _tables.print_json({"peers": found})
    elif not found:
        note("This node has no peer yet. `actp peer link` prints the link to give to one.")
    else:
        rows = map(_peer_row, found)
        _tables.print_rows(["PEER", "NAME", "STATE", "QUEUED", "KEY", "PROBLEM"], rows)


@command.command()
@click.argument("peer_id", metavar="ID")
@click.option("--force", is_flag=True, help="Also if messages still wait for it.")
@_with_client
def remove(node: "RelayClient", peer_id: str, force: bool) -> None:
    """Remove a peer. Its key is refused until the link is replaced."""
    node.remove_peer(peer_id, force=force)
    note(f"Removed {peer_id}. It still knows the link; `actp peer link --rotate` replaces that.")


@command.command()
@click.option("--rotate", is_flag=True, help="Replace its token first. Present peers stay.")
@_with_client
def link(node: "RelayClient", rotate: bool) -> None:
    """Print the node's link."""
    click.echo(node.rotate_link() if rotate else node.link())
