"""`actp up`: from ssh access to a working agent."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from actp.cli._common import config_option, note, say
from actp.client.text import one_line
from actp.system.shell import command_line

if TYPE_CHECKING:
    from actp.hosts.setup import Ready

TEXT_WIDTH = 96


@click.command()
@click.argument("host")
@click.option("--name", default="", help="What to call it in AGENT@NAME (default: the host's).")
@click.option("--port", type=click.IntRange(1, 65535), metavar="PORT", help="Its ssh port.")
@click.option("--folder", default="", metavar="PATH", help="A folder there, in place of ~/.actp.")
@config_option
def command(host: str, name: str, port: int | None, folder: str, config: str | None) -> None:
    """Set up, start or upgrade a machine that you can ssh to.

    HOST is [USER@]HOST, or a name from your ssh configuration. It needs no root, open port or
    internet there. Running this again is safe: settings, sessions and running turns are kept.
    """
    from actp.hosts.setup import up
    from actp.net.ssh_login import at_terminal

    ready = up(
        host,
        name=name,
        port=port or 0,
        folder=folder,
        config=config,
        progress=say,
        terminal=at_terminal(),
    )
    for warning in ready.warnings:
        note("\n" + click.wrap_text(one_line(f"Warning: {warning}"), TEXT_WIDTH))
    _print_next_steps(ready, ["--config", config] if config else [])


def _print_next_steps(ready: "Ready", flags: list[str]) -> None:
    click.echo("\n" + one_line(f"{ready.name} is ready, with actp {ready.version}."))
    if not ready.agents:
        click.echo("It has no agents yet. Add one under server.agents in its actp.yaml.")
        return
    click.echo(one_line(f"Its agents: {', '.join(ready.agents)}."))
    steps = {
        one_line(command_line(["actp", *args])): purpose
        for args, purpose in _next_steps(ready, flags)
    }
    width = max(map(len, steps))
    click.echo("\nNext:\n")
    for line, purpose in steps.items():
        click.echo(f"    {line:<{width}}  # {purpose}")


def _next_steps(ready: "Ready", flags: list[str]) -> Iterator[tuple[list[str], str]]:
    name = ready.name
    agent = "claude" if "claude" in ready.agents else ready.agents[0]
    address = f"{agent}@{name}"
    if "demo" in ready.agents and agent != "demo":
        yield [f"demo@{name}", "-p", "Hello", *flags], "try it; this one needs no account"
    if agent != "demo":
        yield ["login", address, *flags], "once, unless it is logged in there"
    yield [address, "-p", "Hello", *flags], "on the host's own files"
    yield [address, "--here", "-p", "Review this", *flags], "on the folder that you are in"
    yield ["setup", "zed", address, "--here", *flags], "or jetbrains, neovim, acpx, toad"
    yield ["down", name, *flags], "stop it"
