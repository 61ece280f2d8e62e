"""`actp runtimes`: the agents that actp knows, and its own installs of them."""

import os
import subprocess

import click

from actp.agents import install as installing
from actp.agents.launch import base_environment
from actp.cli._common import config_option, note, print_table, say
from actp.client.text import one_line
from actp.config.catalog import PRESETS
from actp.config.schema import ServerSettings
from actp.config.settings import load_settings
from actp.errors import ActpError


@click.group()
def command() -> None:
    """Install, log in and remove the agents that `preset` can name."""


def _environment(config: str | None) -> dict[str, str]:
    return base_environment(load_settings(config).server or ServerSettings())


def _program_in_use(name: str, env: dict[str, str]) -> str:
    return next((each.program for each in installing.runtimes(env) if each.name == name), "")


@command.command("list")
@config_option
def list_runtimes(config: str | None) -> None:
    """List every runtime, and whether this machine has it."""
    rows = [
        (name, PRESETS[name].name, state, program or " ".join(PRESETS[name].packages) or "-")
        for name, state, program in installing.runtimes(_environment(config))
    ]
    print_table(("NAME", "AGENT", "STATE", "PROGRAM OR PACKAGES"), rows)


@command.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@config_option
def install(names: tuple[str, ...], config: str | None) -> None:
    """Install runtimes now, ahead of their first use, and print their programs."""
    env = _environment(config)
    for name in names:
        program = installing.install(name, env, say)
        click.echo(one_line(program))
        if (used := _program_in_use(name, env)) != program:
            say(f"The server will still use {used}, which is on its PATH.")


@command.command()
@click.argument("name")
@config_option
def login(name: str, config: str | None) -> None:
    """Run a runtime's own login, installing it first if need be."""
    if name == "demo":
        raise ActpError("the demonstration agent needs no login")
    env = _environment(config)
    program = _program_in_use(name, env) or installing.install(name, env, say)
    if not PRESETS[name].login_args:
        note(f"Starting {PRESETS[name].name}. Sign in there, and then leave it.")
    env["PATH"] = os.pathsep.join([env["PATH"], os.path.dirname(program)])
    raise SystemExit(subprocess.call([program, *PRESETS[name].login_args], env=env))


@command.command()
@click.argument("name")
def remove(name: str) -> None:
    """Delete actp's install of a runtime. Its login and its sessions stay."""
    if not installing.remove(name):
        raise ActpError(f"actp has not installed {name}; `actp runtimes list` shows what it has")
    note(f"Removed {name}.")
