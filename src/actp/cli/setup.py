"""`actp setup`: print or write an editor's configuration."""

import json
import os
import re
import shlex
from collections.abc import Callable
from functools import partial
from string import Template
from typing import Any, NamedTuple

import click

from actp.cli._common import note, target_options
from actp.client import sessions
from actp.client.paths import parse_map
from actp.client.target import Target, resolve, split_address
from actp.config import editors
from actp.config.home import absolute, home_environment
from actp.config.remotes import find_remote
from actp.config.saved_remote import check_variable_name
from actp.errors import ActpError, Refused
from actp.system.program import own_command
from actp.system.threads import in_thread
from actp.wire.forwarding import parse_kinds

CHECK_SECONDS = 3.0  # for the server to say whether it has the agent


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


class SettingsFile(NamedTuple):
    """A client that is configured in a JSON file."""

    path: Callable[[], str]
    settings: Callable[[BridgeCommand], dict[str, Any]]
    next_step: str


class Snippet(NamedTuple):
    """A client whose configuration actp can only print."""

    text: Callable[[BridgeCommand], str]
    advice: str


CODECOMPANION = """\
require("codecompanion").setup({
  adapters = {
    acp = {
      [$key] = function()
        return require("codecompanion.adapters").extend("claude_code", {
          name = $key,
          formatted_name = $name,
          commands = { default = { $argv } },
          -- The agent is logged in on the server.
          handlers = { auth = function() return true end },
        })
      end,
    },
  },
  interactions = { chat = { adapter = $key } },
})"""


def _codecompanion(bridge: BridgeCommand) -> str:
    return Template(CODECOMPANION).substitute(
        key=_lua_string(re.sub(r"\W", "_", bridge.name, flags=re.ASCII)),
        name=_lua_string(bridge.name),
        argv=", ".join(map(_lua_string, bridge.argv_with_env())),
    )


def _lua_string(text: str) -> str:
    escaped = re.sub(r'["\\]', r"\\\g<0>", text)
    return '"' + re.sub(r"[\x00-\x1f]", lambda found: f"\\{ord(found[0]):03}", escaped) + '"'


def _json(content: object) -> str:
    return json.dumps(content, indent=2)


CLIENTS: dict[str, SettingsFile | Snippet] = {
    "zed": SettingsFile(
        editors.zed_settings,
        lambda bridge: {"agent_servers": {bridge.name: {"type": "custom"} | bridge.entry()}},
        "choose {name} in the agent panel",
    ),
    "jetbrains": SettingsFile(
        lambda: absolute("~/.jetbrains/acp.json"),
        lambda bridge: {"agent_servers": {bridge.name: bridge.entry()}},
        "choose {name} in AI Chat",
    ),
    "neovim": Snippet(
        _codecompanion, "Merge this into your CodeCompanion set-up, then run :CodeCompanionChat."
    ),
    "acpx": SettingsFile(
        lambda: absolute("~/.acpx/config.json"),
        lambda bridge: {"agents": {bridge.name: {"argv": bridge.argv_with_env()}}},
        "try: acpx {name} exec hello",
    ),
    "toad": Snippet(
        lambda bridge: shlex.join(
            ["toad", "acp", shlex.join(bridge.argv_with_env()), "--title", bridge.name]
        ),
        "Run this in your project's folder.",
    ),
    "json": Snippet(lambda bridge: _json(bridge.entry()), ""),
}


def _configure(client: SettingsFile | Snippet, bridge: BridgeCommand, write: bool) -> None:
    if isinstance(client, Snippet):
        click.echo(client.text(bridge))
        if client.advice:
            note(client.advice)
        return
    path = client.path()
    next_step = client.next_step.format(name=bridge.name)
    if not write:
        click.echo(_json(client.settings(bridge)))
        note(f"Add this to {path}, or let --write do that. Then {next_step}")
    elif editors.add_settings(path, client.settings(bridge)):
        note(f"Saved {bridge.name} in {path}. Now {next_step}")
    else:
        note(f"{path} already has {bridge.name}. Now {next_step}")


@click.command("setup")
@click.argument("client", type=click.Choice(list(CLIENTS)), metavar="CLIENT")
@click.argument("address", metavar="AGENT@SERVER")
@click.option("--here", is_flag=True, help="Work on whichever folder the editor has open.")
@click.option("--cwd", metavar="FOLDER", help="Start every session there, such as actp://website.")
@click.option(
    "--map",
    "maps",
    metavar="FROM=TO",
    multiple=True,
    help="Translate a folder of this machine to one of the server. Repeatable.",
)
@click.option("--offer-env", metavar="NAME", multiple=True, help="Give the agent this variable.")
@click.option(
    "--forward", metavar="KINDS", multiple=True, help="Forward any of mcp, ports and ssh-agent."
)
@click.option("--write", is_flag=True, help="Add it to the editor's settings file.")
@target_options
def command(
    client: str,
    address: str,
    here: bool,
    cwd: str | None,
    maps: tuple[str, ...],
    offer_env: tuple[str, ...],
    forward: tuple[str, ...],
    write: bool,
    **connection: Any,
) -> None:
    """Print the configuration that connects an editor to an agent.

    CLIENT is zed, jetbrains, neovim, acpx or toad, or json for any other.
    """
    if write and isinstance(CLIENTS[client], Snippet):
        raise ActpError(f"{client} has no JSON settings file to change. Leave out --write.")
    if here and (cwd or maps):
        raise ActpError("--here follows the editor's own folder. Leave out --cwd and --map.")
    agent, server = split_address(address)
    values: dict[str, list[Any]] = {
        "--cwd": [cwd],
        "--map": ["=".join(parse_map(entry)) for entry in maps],
        "--token-env": [connection["token_env"]],
        "--token-file": [_absolute(connection["token_file"])],
        "--config": [_absolute(connection["config"])],
        "--offer-env": list(offer_env),
        "--forward": [",".join(parse_kinds(forward))],
    }
    argv = [*own_command(), address, *_flags(values)]
    if here:
        argv.append("--here")
    if connection["insecure"]:
        argv.append("--insecure")
    # The token's variable may be set only where the client runs.
    lacks_token = connection["token_env"] and not os.environ.get(connection["token_env"])
    target = resolve(server, token="unchecked" if lacks_token else None, **connection)
    if lacks_token or not _check_agent(target, agent):
        note(f"The name {agent} was not checked, since the server could not be asked from here.")
    saved = None if "://" in server else find_remote(server, connection["config"])
    name = f"{agent}@{server if saved else target.host}"
    _configure(CLIENTS[client], BridgeCommand(name, argv, home_environment()), write)
    if not (cwd or maps or here):
        note(
            "The editor will ask for its own folder, which is refused unless the server has it "
            f"too. If not, add --cwd actp://WORKSPACE; `actp agents {server}` lists them. "
            "To work on the editor's folder itself, add --here."
        )
    if not (connection["token_file"] or connection["token_env"] or (saved and saved.token())):
        note(
            "The token comes from ACTP_TOKEN, which an editor may not have. To save it, run "
            "`actp remote add NAME URL --token-stdin`, and use NAME as the server."
        )


def _check_agent(target: Target, agent: str) -> bool:
    """Raises ActpError for an agent that the server lacks. False if the server does not say."""
    target.never_ask()  # a password prompt would be left behind on the terminal
    try:
        in_thread(partial(sessions.fetch_agent, target, agent)).result(CHECK_SECONDS)
    except (ActpError, TimeoutError) as error:
        if isinstance(error, Refused) and error.code == sessions.UNKNOWN_AGENT:
            raise
        return False
    return True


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
