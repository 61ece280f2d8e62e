"""What can follow on a command line. It reads the commands themselves, so a new one needs nothing.

An argument's values are told by its name or its usage: SESSION or ID, SERVER, AGENT@SERVER.
"""

import re
import threading
from contextlib import suppress
from typing import Any

import click
from click.shell_completion import split_arg_string

from actp.cli import bridge
from actp.cli._group import command_names, load
from actp.client import api
from actp.client.lookup import THIS_MACHINE, Fetch, Found, Survey
from actp.client.sessions import list_sessions
from actp.client.target import Target
from actp.client.text import one_line
from actp.config.remotes import saved_remotes
from actp.errors import ActpError

Candidates = dict[str, str]  # each word, and its description

WAIT_SECONDS = 1.5  # for servers
RECENT_SESSIONS = 50  # of each server
_CURSOR = "\0"
_NEEDS_NO_QUOTES = re.compile(r"[\w@:=.,/+-]+")  # a shell may insert a server's words as they are


def split_line(line: str) -> list[str]:
    """Its words. The last is the one at the cursor, which may be empty."""
    *words, last = split_arg_string(line + _CURSOR)
    return [*words, last.removesuffix(_CURSOR)]


def complete(words: list[str], begun: str) -> Candidates:
    """What starts with `begun` and can follow `actp WORDS`."""
    try:
        found = _candidates(words, begun)
    except ActpError:
        return {}
    return {
        word: one_line(description)
        for word, description in found.items()
        if word.startswith(begun) and _NEEDS_NO_QUOTES.fullmatch(word)
    }


def _candidates(words: list[str], begun: str) -> Candidates:
    if not words or words == ["help"]:
        names = [name for name in ("help", "bridge", *command_names()) if name.startswith(begun)]
        return dict.fromkeys(names, "") or ({} if words else _addresses())
    if words[0] == "help":
        words = words[1:]
    command = _bridge_command() if "@" in words[0] or words[0] == "bridge" else load(words[0])
    arguments = words[:1] if "@" in words[0] else []
    rest = iter(words[1:])
    for word in rest:
        option = _options(command).get(word)
        if option and not option.is_flag:
            if next(rest, None) is None:
                return _values(option, [])
        elif isinstance(command, click.Group) and word in command.commands:
            command = command.commands[word]
        elif not word.startswith("-"):
            arguments.append(word)
    return _flags(command, begun) if begun.startswith("-") else _arguments(command, arguments)


def _bridge_command() -> click.Command:
    options = [
        click.Option([f"--{name}"], is_flag=not takes, help=words)
        for name, (takes, words) in bridge.FLAGS.items()
    ]
    address = click.Argument(["address"], metavar="AGENT@SERVER")
    return click.Command("bridge", params=[address, click.Option(["-p"]), *options])


def _options(command: click.Command) -> dict[str, click.Option]:
    return {
        spelling: param
        for param in command.params
        if isinstance(param, click.Option) and not param.hidden
        for spelling in param.opts + param.secondary_opts
    }


def _flags(command: click.Command, begun: str) -> Candidates:
    options = _options(command)
    flag, equals, _ = begun.partition("=")
    if equals and flag in options:
        return {f"{flag}={word}": about for word, about in _values(options[flag], []).items()}
    return {spelling: option.help or "" for spelling, option in options.items()} | {"--help": ""}


def _arguments(command: click.Command, given: list[str]) -> Candidates:
    if isinstance(command, click.Group):
        subcommands = command.commands.items()
        return {name: each.get_short_help_str() for name, each in subcommands if not each.hidden}
    arguments = [param for param in command.params if isinstance(param, click.Argument)]
    for position, argument in enumerate(arguments):
        if position == len(given) or argument.nargs < 0:
            return _values(argument, given)
    return {}


def _values(param: click.Parameter, given: list[str]) -> Candidates:
    if isinstance(param.type, click.Choice):
        return dict.fromkeys(map(str, param.type.choices), "")
    usage = param.metavar or ""
    terms = {*re.findall(r"[A-Z]+", usage), str(param.name).upper()}
    actions = re.findall(r"[a-z]+", usage)  # as in `[SERVER] [show|rm ID]`
    if actions and set(actions).intersection(given):
        return _sessions()
    found = dict.fromkeys(actions, "")
    if "@SERVER" in usage:
        found |= _addresses()
    elif terms & {"SERVER", "HOST"} and not given and isinstance(param, click.Argument):
        found |= {name: remote.url for name, remote in saved_remotes().items()}
    if terms & {"SESSION", "SESSIONS"} or usage.strip("[]") == "ID...":
        found |= _sessions()
    return found


def _addresses() -> Candidates:
    agents = _ask(_fetch_agents, this_machine=False)
    return {f"{found.session['id']}@{found.server}": "" for found in agents}


def _fetch_agents(target: Target) -> list[dict[str, Any]]:
    return list(api.get_json(target, "/api/v1/agents", "agents")["agents"])


def _sessions() -> Candidates:
    candidates = {}
    for found in _ask(
        lambda target: list_sessions(target, limit=RECENT_SESSIONS), this_machine=True
    ):
        session = found.session
        candidates[session["id"]] = session["title"]
        if session.get("titleGiven"):
            candidates[session["title"]] = f"{session['agent']} on {found.server}"
    return candidates


def _ask(fetch: Fetch, *, this_machine: bool) -> list[Found]:
    """What the servers have answered in time."""
    survey = Survey.of(None, {})
    if not this_machine:
        survey.servers.pop(THIS_MACHINE, None)
    found: list[Found] = []

    def collect() -> None:
        with suppress(ActpError):
            for batch in survey.ask(fetch):
                found.extend(batch)

    thread = threading.Thread(target=collect, daemon=True)
    thread.start()
    thread.join(WAIT_SECONDS)
    return list(found)
