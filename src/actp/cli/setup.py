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


class Launcher(NamedTuple):
    name: str
    argv: list[str]
    env: dict[str, str]

    def entry(self) -> dict[str, object]:
        return {"command": self.argv[0], "args": self.argv[1:], "env": self.env}

    def words(self) -> list[str]:
        """For a client that takes no environment."""
        variables = [f"{name}={value}" for name, value in self.env.items()]
        return ["env", *variables, *self.argv] if variables else self.argv


def _json(content: object) -> str:
    return json.dumps(content, indent=2)


# Each client: what to print, and where that goes.
CLIENTS: dict[str, tuple[Callable[[Launcher], str], str]] = {
    "zed": (
        lambda it: _json({"agent_servers": {it.name: {"type": "custom"} | it.entry()}}),
        "Add this to Zed's settings.json, then choose {name} in the agent panel.",
    ),
    "jetbrains": (
        lambda it: _json({"agent_servers": {it.name: it.entry()}}),
        "Add this to ~/.jetbrains/acp.json, then choose {name} in AI Chat.",
    ),
    "acpx": (
        lambda it: _json({"agents": {it.name: {"argv": it.words()}}}),
        "Add this to ~/.acpx/config.json, then try: acpx {name} exec hello",
    ),
    "toad": (
        lambda it: shlex.join(["toad", "acp", shlex.join(it.words()), "--title", it.name]),
        "Run this in your project's folder.",
    ),
    "json": (lambda it: _json(it.entry()), ""),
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
    **how: Any,
) -> None:
    """Print the configuration that connects an editor to an agent.

    CLIENT is zed, jetbrains, acpx or toad, or json for any other.
    """
    agent, server = split_address(address)
    flags = [("cwd", cwd), *(("map", "=".join(parse_map(entry))) for entry in maps)]
    flags += [("token-env", how["token_env"]), ("token-file", _full(how["token_file"]))]
    flags += [("config", _full(how["config"])), *(("offer-env", name) for name in offer_env)]
    for flag, value in flags:
        if value and flag.endswith("-env"):
            check_variable_name(f"--{flag}", value)
    # A variable may be set only where the client runs.
    target = resolve(server, token="unchecked" if how["token_env"] else None, **how)
    argv = [*own_command(), address, *(w for flag, x in flags if x for w in (f"--{flag}", x))]
    argv += ["--insecure"] * how["insecure"]
    saved = None if "://" in server else find_remote(server, how["config"])
    name = f"{agent}@{server if saved else target.host}"
    render, advice = CLIENTS[client]
    env = {"ACTP_HOME": home()} if os.environ.get("ACTP_HOME") else {}
    click.echo(render(Launcher(name, argv, env)))
    if advice:
        note(advice.format(name=name))
    if not (cwd or maps):
        note(
            "The editor will ask for its own folder, which is refused unless the server has it "
            f"too. If not, add --cwd actp://WORKSPACE; `actp agents {server}` lists them."
        )
    if not (how["token_file"] or how["token_env"] or (saved and saved.token())):
        note(
            "The token comes from ACTP_TOKEN, which an editor may not have. To save it, run "
            "`actp remote add NAME URL --token-stdin`, and use NAME as the server."
        )


def _full(path: str | None) -> str | None:
    return path and absolute(path)
