"""`actp init`: from nothing to the commands that reach this machine's agents."""

import getpass
import os
import shutil
import sys
from functools import partial

import click

from actp.agents.install import presets_here
from actp.agents.launch import base_environment
from actp.cli._common import config_option
from actp.cli.token import UNSANDBOXED_WARNING
from actp.client.text import one_line
from actp.config.home import settings_path
from actp.config.names import short_name, unused_name
from actp.config.schema import NO_PORT, ServerSettings
from actp.config.setup import write_server_settings
from actp.config.tokens import create_token, load_tokens
from actp.config.writing import make_private_folder
from actp.errors import ActpError
from actp.system.shell import command_line
from actp.wire.addresses import is_loopback, join_host, own_address

FIRST_TOKEN_NAME = "laptop"
NO_AGENT_FOUND = """
No ACP agent was found. The demonstration agent needs no account. For Claude Code, add an agent
with `preset: claude-code` to the settings, and its first use installs it. `actp runtimes list`
shows the others."""


@click.command()
@click.argument("folders", nargs=-1, metavar="[FOLDER...]")
@click.option(
    "--listen",
    default=ServerSettings().listen,
    metavar="HOST:PORT",
    help="0.0.0.0:7860 lets other machines connect (default: 127.0.0.1:7860).",
)
@click.option("--name", default="", help="What clients call this server (default: the host name).")
@config_option
def command(folders: tuple[str, ...], listen: str, name: str, config: str | None) -> None:
    """Set this machine up to share its agents.

    Each FOLDER becomes a workspace, in which sessions may start; with none, the current folder
    does. Every known agent that is installed here is shared, and so is the demo agent. The first
    token, laptop, may use them all with no sandbox. Settings that already have a `server` section
    are left alone.
    """
    from actp.client.owners import owns_sessions

    if listen == NO_PORT:
        raise ActpError(
            "--listen takes HOST:PORT. For a server with no port, run `actp up` on the machine "
            "that you ssh from."
        )
    env = base_environment(ServerSettings())
    presets = presets_here(env)
    settings = write_server_settings(
        settings_path(config), folders=folders or (".",), presets=presets, listen=listen, name=name
    )
    server = settings.require_server()
    url = _url(server)
    token_name = unused_name(FIRST_TOKEN_NAME, load_tokens(server))
    token, _ = create_token(
        server,
        token_name,
        default_workspace=server.workspaces[0].name,
        owns_sessions=partial(owns_sessions, settings),
    )

    click.echo(f"Wrote {one_line(settings.path)}")
    for workspace in server.workspaces:
        click.echo(f"  workspace {workspace.name}: {one_line(workspace.path)}")
    for agent in server.agents:
        click.echo(f"  agent {agent.id}: {agent.name}")
    if presets == ["demo"]:
        click.echo(NO_AGENT_FOUND)
    click.echo(f"\nYour first token, {token_name}, is shown only now:\n\n    {token}\n")
    click.echo(click.wrap_text(UNSANDBOXED_WARNING, width=96))
    _print_next_steps(server, url, ["--config", settings.path] if config else [])


def _print_next_steps(server: ServerSettings, url: str, config_flags: list[str]) -> None:
    actp = ["actp"] if shutil.which("actp") else [sys.executable, "-m", "actp"]
    remote = short_name(server.name, "workstation")
    address = f"{server.agents[0].id}@{remote}"
    host, port = server.address
    _print_step("1. On this machine, start the server:", [*actp, "serve", *config_flags])
    if is_loopback(host):
        where = "In another terminal here"
    else:
        where = "On the other machine"
        actp = ["actp"]
    _print_step(
        f"2. {where}, save it (paste the token when asked) and try it:",
        [*actp, "remote", "add", remote, url, "--token-stdin"],
        [*actp, address, "-p", "What is in this folder?"],
    )
    _print_step(
        "3. In an editor or any other ACP client, the agent's command is:",
        [*actp, address, "--cwd", f"actp://{server.workspaces[0].name}"],
    )
    if is_loopback(host):
        forward = f"{port}:{join_host(host, port)}"
        _print_step(
            "The server listens on loopback only. For another machine, either set\n"
            f"`listen: 0.0.0.0:{port}` and use the URL that the server then prints, or run this\n"
            "on that machine before steps 2 and 3:",
            ["ssh", "-N", "-L", forward, f"{getpass.getuser()}@{own_address()}"],
        )
    else:
        click.echo("\nIf the other machine knows this one by another address, put that in the URL.")


def _print_step(title: str, *commands: list[str]) -> None:
    click.echo(f"\n{title}\n")
    for argv in commands:
        click.echo(f"    {command_line(argv)}")


def _url(server: ServerSettings) -> str:
    host, port = server.address
    if is_loopback(host):
        return f"http://{join_host(host, port)}"
    from actp.net.tls import own_certificate

    # The server would make this certificate at its first start. Made now, its pin can be shown.
    make_private_folder(server.state_dir)
    pin = own_certificate(os.path.join(server.state_dir, "tls.pem"))
    return f"https://{join_host(own_address(host), port)}#sha256={pin}"
