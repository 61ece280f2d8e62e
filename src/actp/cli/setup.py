"""`actp setup`: print an editor's configuration."""

import json
import os
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from actp.cli._common import note, target_options
from actp.client.paths import parse_map
from actp.client.target import resolve, split_address
from actp.config.home import absolute, home
from actp.config.remotes import find_remote
from actp.config.saved_remote import check_variable_name
from actp.system.program import own_command


class BridgeCommand(NamedTuple):
    name: str
    argv: list[str]
    env: dict[str, str]

    def entry(self) -> dict[str, object]:
        return {"command": self.argv[0], "args": self.argv[1:], "env": self.env}

    def argv_with_env(self) -> list[str]:
        """For a client that takes no environment."""
        variables = [f"{name}={value}" for name, value in self.env.items()]
        return ["env", *variables, *self.argv] if variables else self.argv


def _json(content: object) -> str:
    return json.dumps(content, indent=2)


# Each client: what to print, and where that goes.
CLIENTS: dict[str, tuple[Callable[[BridgeCommand], str], str]] = {
    "zed": (
        lambda bridge: _json({"agent_servers": {bridge.name: {"type": "custom"} | bridge.entry()}}),
        "Add this to Zed's settings.json, then choose {name} in the agent panel.",
    ),
    "jetbrains": (
        lambda bridge: _json({"agent_servers": {bridge.name: bridge.entry()}}),
        "Add this to ~/.jetbrains/acp.json, then choose {name} in AI Chat.",
    ),
    "acpx": (
        lambda bridge: _json({"agents": {bridge.name: {"argv": bridge.argv_with_env()}}}),
        "Add this to ~/.acpx/config.json, then try: acpx {name} exec hello",
    ),
    "toad": (
        lambda bridge: shlex.join(
            ["toad", "acp", shlex.join(bridge.argv_with_env()), "--title", bridge.name]
        ),
        "Run this in your project's folder.",
    ),
    "json": (lambda bridge: _json(bridge.entry()), ""),
}


@click.command("setup")
@click.argument("client", type=click.Choice(list(CLIENTS)), metavar="CLIENT")
@click.argument("address", metavar="AGENT@SERVER")
@click.option("--cwd", metavar="FOLDER", help="Start every session there, such as actp://website.")
@click.option("--map", "maps", metavar="FROM=TO", multiple=True, help="Translate a folder.")
@click.option("--offer-env", metavar="NAME", multiple=True, help="Give the agent this variable.")
@target_options
def command(
    client: str,
    address: str,
    cwd: str | None,
    maps: tuple[str, ...],
    offer_env: tuple[str, ...],
    **connection: Any,
) -> None:
    """Print the configuration that connects an editor to an agent.

    CLIENT is zed, jetbrains, acpx or toad, or json for any other.
    """
    agent, server = split_address(address)
    values: dict[str, list[Any]] = {
        "--cwd": [cwd],
        "--map": ["=".join(parse_map(entry)) for entry in maps],
        "--token-env": [connection["token_env"]],
        "--token-file": [_absolute(connection["token_file"])],
        "--config": [_absolute(connection["config"])],
        "--offer-env": list(offer_env),
    }
    argv = [*own_command(), address, *_flags(values)]
    if connection["insecure"]:
        argv.append("--insecure")
    # The token's variable may be set only where the client runs.
    stand_in_token = "unchecked" if connection["token_env"] else None
    target = resolve(server, token=stand_in_token, **connection)
    saved = None if "://" in server else find_remote(server, connection["config"])
    name = f"{agent}@{server if saved else target.host}"
    render, advice = CLIENTS[client]
    env = {"ACTP_HOME": home()} if os.environ.get("ACTP_HOME") else {}
    click.echo(render(BridgeCommand(name, argv, env)))
    if advice:
        note(advice.format(name=name))
    if not (cwd or maps):
        note(
            "The editor will ask for its own folder, which is refused unless the server has it "
            f"too. If not, add --cwd actp://WORKSPACE; `actp agents {server}` lists them."
        )
    if not (connection["token_file"] or connection["token_env"] or (saved and saved.token())):
        note(
            "The token comes from ACTP_TOKEN, which an editor may not have. To save it, run "
            "`actp remote add NAME URL --token-stdin`, and use NAME as the server."
        )


def _flags(values_by_flag: dict[str, list[Any]]) -> list[str]:
    """Empty values are left out. Raises ActpError for a secret in place of a variable's name."""
    words = []
    for flag, values in values_by_flag.items():
        for value in filter(None, values):
            if flag.endswith("-env"):
                check_variable_name(flag, value)
            words += [flag, value]
    return words


def _absolute(path: str | None) -> str | None:
    return path and absolute(path)
