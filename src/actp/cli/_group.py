"""Find a command, run it, and turn what went wrong into an exit code."""

import gc
import importlib
import io
import itertools
import os
import pkgutil
import sys

import click

from actp.cli import USAGE_EXIT_CODE, bridge
from actp.errors import ActpError

_ALIASES = {"--version": "version", "-version": "version", "-v": "version"}
_HELP_FLAGS = ("-h", "-help", "--help")
_USAGE = """\
Run coding agents on one machine and use them from any other.

Usage:
  actp up HOST                  start here: set up a machine that you can ssh to
  actp init [FOLDER...]         or share the agents of this machine
  actp AGENT@SERVER             the command that an ACP client runs as its agent
  actp AGENT@SERVER -p TEXT     one prompt, from a terminal or a script
  actp help COMMAND             a command's flags; `actp help bridge` for AGENT@SERVER"""
# The everyday ones come first. A command that is not named here is listed last.
_GROUPS = {
    "Connect to a machine": ("up", "agents", "login", "remote", "setup", "pair", "down"),
    "Work with an agent": ("attach", "run", "wait", "sessions", "forward", "on", "usage"),
    "Review and keep its changes": ("diff", "take", "undo", "copies"),
    "Run a server": ("init", "serve", "service", "status", "restart", "stop", "runtimes"),
    "Control who can reach it": ("token", "links", "tunnel"),
    "Join several machines": ("peer", "gateway", "fleet"),
    "Look after actp": ("doctor", "dashboard", "tray", "completion", "version"),
}
_OTHERS = "More"


def run(argv: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name must not crash a legacy console.
    if not argv or argv in (["help"], ["help", "help"]) or argv[0] in _HELP_FLAGS:
        _print_usage()
        return 0 if argv else USAGE_EXIT_CODE
    if argv[:2] == ["help", "bridge"]:
        click.echo(bridge.help_text())
        return 0
    if argv[0] == "help":
        argv = [*argv[1:], "--help"]
    name = _ALIASES.get(argv[0], argv[0])
    command = load(name)
    gc.freeze()  # the collector then skips the imported modules, also at the exit
    gc.enable()
    args = _with_two_dashes(command, argv[1:])
    try:
        code = command.main(args, f"actp {name}", standalone_mode=False)
    except click.UsageError as error:
        return _report(error)
    except click.ClickException as error:
        raise ActpError(error.format_message()) from None
    except click.Abort:
        raise KeyboardInterrupt from None
    # Scripts written for Go's flag package expect -h to end as a usage error.
    return USAGE_EXIT_CODE if "-h" in argv and "--help" in args else int(code or 0)


def command_names() -> list[str]:
    names = [module.name for module in pkgutil.iter_modules([os.path.dirname(__file__)])]
    return [name for name in names if not name.startswith("_") and name != "bridge"]


def load(name: str) -> click.Command:
    if name not in command_names():
        import difflib

        advice = "`actp help` lists the commands. An agent needs its server: `actp AGENT@SERVER`."
        if near := difflib.get_close_matches(name, command_names(), n=1):
            advice = f"Did you mean `actp {near[0]}`?"
        if name.startswith("-"):
            advice = "Flags go after the command or AGENT@SERVER."
        raise ActpError(f"unknown command {name!r}. {advice}")
    command: click.Command = importlib.import_module(f"actp.cli.{name}").command
    return command


def groups() -> dict[str, tuple[str, ...]]:
    """Every command, under a heading that gives its purpose."""
    names = command_names()
    present = {
        heading: tuple(name for name in members if name in names)
        for heading, members in _GROUPS.items()
    }
    grouped = set(itertools.chain(*_GROUPS.values()))
    present[_OTHERS] = tuple(name for name in names if name not in grouped)
    return {heading: members for heading, members in present.items() if members}


def _print_usage() -> None:
    click.echo(_USAGE)
    for heading, names in groups().items():
        click.echo(f"\n{heading}:")
        for name in names:
            click.echo(f"  {name:<12}{load(name).get_short_help_str(66)}")


def _flags(command: click.Command) -> dict[str, bool]:
    """Whether each flag of a command and its subcommands takes a value."""
    takes_value: dict[str, bool] = {}
    for param in command.params:
        if isinstance(param, click.Option):
            takes_value |= dict.fromkeys(param.opts + param.secondary_opts, not param.is_flag)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            takes_value |= _flags(subcommand)
    return takes_value


def _with_two_dashes(command: click.Command, args: list[str]) -> list[str]:
    """Spell `-name` as `--name`, and leave alone a value that only looks like a flag."""
    takes_value = _flags(command)
    remaining = iter(args)
    spelled = []
    for arg in remaining:
        flag, equals, value = arg.partition("=")
        if flag.startswith("-") and f"-{flag}" in takes_value:
            flag = f"-{flag}"
        spelled.append("--help" if arg in _HELP_FLAGS else flag + equals + value)
        if arg == "--":
            spelled.extend(remaining)
        elif takes_value.get(flag) and not equals:
            spelled.extend(itertools.islice(remaining, 1))
    return spelled


def _report(error: click.UsageError) -> int:
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        raise ActpError(f"a subcommand is missing.\n\n{error.format_message()}")
    if isinstance(error, click.NoSuchOption):  # --sandbox is no typo of --no-sandbox
        opposite = "--no-" + error.option_name.lstrip("-")
        similar = [name for name in error.possibilities or () if name != opposite]
        error = click.NoSuchOption(error.option_name, possibilities=similar, ctx=error.ctx)
    advice = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
    message = error.format_message().rstrip(".")
    full_stop = "" if message.endswith("?") else "."
    print(f"actp: {message}{full_stop}{advice}", file=sys.stderr)
    unparsable = isinstance(error, click.NoSuchOption | click.BadOptionUsage | click.BadParameter)
    return USAGE_EXIT_CODE if unparsable and not isinstance(error, click.MissingParameter) else 1
