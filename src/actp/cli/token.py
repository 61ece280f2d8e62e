"""`actp token`: the tokens that clients present to this machine's server."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import click

from actp.cli._common import config_option, note, print_table
from actp.cli._fleet import fleet_options
from actp.config import last_run, tokens, values
from actp.config.budgets import parse_budget
from actp.config.schema import Nats, ServerSettings, parse_forbidden
from actp.config.settings import load_settings
from actp.errors import ActpError
from actp.system.shell import command_line

UNSANDBOXED_WARNING = (
    "This token has no sandbox, so it is as good as a shell on this machine: whoever holds it can "
    "make an agent do anything that you can."
)


@click.group()
def command() -> None:
    """Create, list, rotate and revoke the tokens that clients use."""


def _names(*lists: str) -> list[str]:
    return [name.strip() for name in ",".join(lists).split(",") if name.strip()]


def _forbidden(text: str) -> list[str]:
    return list(map(parse_forbidden, _names(text)))


def _lifetime(text: str) -> float:
    if (seconds := values.parse_duration(text)) < 1:
        raise ValueError("give at least 1s, or leave it out for a token that never expires")
    return seconds


@command.command()
@click.option("--name", required=True, help="What to call it, such as the client's machine.")
@click.option(
    "--agents",
    multiple=True,
    default=["*"],
    metavar="A,B",
    help="The agents it may use (default: all).",
)
@click.option(
    "--workspaces",
    multiple=True,
    default=["*"],
    metavar="W,X",
    help="Limit it to these workspaces, in a sandbox (default: all, with no sandbox).",
)
@click.option("--default-workspace", default="", metavar="W", help="Where -p starts its sessions.")
@click.option("--user", default="", help="Tokens with one user share sessions (default: the name).")
@click.option(
    "--expires",
    type=_lifetime,
    metavar="DURATION",
    help="Its life, such as 12h or 30d (default: no end).",
)
@click.option("--no-sandbox", is_flag=True, help="No sandbox, even with --workspaces.")
@click.option(
    "--own-copy", is_flag=True, help="Its user works in a lasting copy of each workspace."
)
@click.option(
    "--git-author",
    type=values.parse_author,
    metavar="AUTHOR",
    help="Who its sandboxed commits are by, as NAME <EMAIL>.",
)
@click.option(
    "--budget",
    type=parse_budget,
    metavar="TOKENS",
    help="How many of the model's tokens it may use a day, such as 2M.",
)
@click.option(
    "--forbid",
    multiple=True,
    type=_forbidden,
    metavar="K,L",
    help="Refuse it any of mcp, ports, ssh-agent and login.",
)
@click.option(
    "--hosts",
    multiple=True,
    metavar="H,I",
    help="With --fleet: the hosts it may use (default: all).",
)
@fleet_options(required=False)
@config_option
def create(
    name: str,
    agents: Sequence[str],
    workspaces: Sequence[str],
    default_workspace: str,
    user: str,
    expires: float | None,
    no_sandbox: bool,
    own_copy: bool,
    budget: int | None,
    git_author: str | None,
    forbid: Sequence[list[str]],
    hosts: Sequence[str],
    fleet: Nats | None,
    config: str | None,
) -> None:
    """Make a token and print it, once.

    The token is alone on stdout, and only its hash is kept. A token with no sandbox is as good as
    a shell on this machine. A flag that takes a list may also be repeated.

    If a user of that name already has sessions or a sandbox home, as after a revocation, the token
    gets a new user, such as laptop-3fa9c1. To give it the earlier sessions, pass --user.
    """
    create_token = _creator(config, fleet, hosts)
    text, token = create_token(
        name,
        agents=_names(*agents),
        workspaces=_names(*workspaces),
        default_workspace=default_workspace,
        user=user,
        lifetime_seconds=expires,
        budget=budget or 0,
        sandbox=False if no_sandbox else None,
        own_copy=own_copy,
        git_author=git_author or "",
        forbid=[kind for kinds in forbid for kind in kinds],
    )
    click.echo(text)
    note(f"Created token {name}. Copy it now: only its hash is kept.")
    if not user and token.user != name:
        note(
            f"The name {name} was used before, so this token has a new user, {token.user}, and "
            "none of the earlier sessions. To get them, revoke it and create it with "
            + command_line(["--user", name])
        )
    if token.expires:
        note(f"It expires at {values.format_time(token.expires)}.")
    if token.budget:
        note(f"Its agents may use {token.budget:,} tokens a day, counted from midnight UTC.")
    if token.sandboxed:
        _describe_sandbox(token, runs_here=fleet is None)
    else:
        note(UNSANDBOXED_WARNING.replace("this machine", "its hosts" if fleet else "this machine"))


def _creator(
    config: str | None, fleet: Nats | None, hosts: Sequence[str]
) -> Callable[..., tuple[str, tokens.Token]]:
    if fleet:
        from actp.fleet import admin

        return partial(admin.create_token, fleet, hosts=_names(*hosts) if hosts else ["*"])
    if hosts:
        raise ActpError("--hosts goes with --fleet URL")
    from actp.client.owners import owns_sessions

    settings = load_settings(config)
    server = settings.require_server()
    return partial(tokens.create_token, server, owns_sessions=partial(owns_sessions, settings))


def _list_fleet(fleet: Nats) -> None:
    from actp.fleet import admin

    rows = [
        (
            token.name,
            ",".join(token.hosts),
            ",".join(token.agents),
            _workspaces(token),
            *_last_columns(token),
        )
        for token in admin.list_tokens(fleet)
    ]
    print_table(("NAME", "HOSTS", "AGENTS", "WORKSPACES", "USER", "SANDBOX", "EXPIRES"), rows)


def _describe_sandbox(token: tokens.Token, *, runs_here: bool) -> None:
    from actp.agents import sandbox

    note(f"Its agents run in a sandbox, limited to: {', '.join(token.workspaces)}.")
    if runs_here and (reason := sandbox.problem()):
        note(f"Warning: the server will refuse it, since no sandbox works here: {reason}.")
        note(f"Fix that, {sandbox.WAY_OUT}.")


@command.command("list")
@fleet_options(required=False)
@config_option
def list_tokens(config: str | None, fleet: Nats | None) -> None:
    """List the tokens and what each may use."""
    if fleet:
        _list_fleet(fleet)
        return
    server = load_settings(config).require_server()
    rows = [
        (
            token.name,
            ",".join(token.agents) or "-",
            _workspaces(token),
            _source(token, server),
            *_last_columns(token),
        )
        for token in tokens.load_tokens(server).values()
    ]
    print_table(("NAME", "AGENTS", "WORKSPACES", "SOURCE", "USER", "SANDBOX", "EXPIRES"), rows)


def _workspaces(token: tokens.Token) -> str:
    names = ",".join(token.workspaces) or "-"
    return f"{names} (own copy)" if token.own_copy else names


def _source(token: tokens.Token, server: ServerSettings) -> str:
    if token.parent:
        return f"paired with {token.parent}"
    return "config" if token in server.tokens else "tokens file"


def _last_columns(token: tokens.Token) -> tuple[str, str, str]:
    return token.user, "yes" if token.sandboxed else "no", _expiry(token)


def _expiry(token: tokens.Token) -> str:
    if token.expires is None:
        return "never"
    return "expired" if token.expired(time.time()) else values.format_time(token.expires)


@command.command()
@click.argument("name")
@fleet_options(required=False)
@config_option
def revoke(name: str, config: str | None, fleet: Nats | None) -> None:
    """Delete a token. A running server then ends its links."""
    if fleet:
        from actp.fleet import admin

        admin.revoke_token(fleet, name)
    else:
        last_run.revoke_despite_mistakes(config, name)
    note(f"Revoked token {name}.")


@command.command()
@click.argument("name")
@click.option("--expires", type=_lifetime, metavar="DURATION", help="A new life, such as 30d.")
@click.option("--keep-devices", is_flag=True, help="Keep the devices that were paired with it.")
@fleet_options(required=False)
@config_option
def rotate(
    name: str, expires: float | None, keep_devices: bool, config: str | None, fleet: Nats | None
) -> None:
    """Replace a token's secret, and keep its settings and sessions.

    The old secret ends as if it were revoked: its links end, and their turns are cancelled.
    """
    until = expires and round(time.time() + expires)
    devices: list[str] = []
    if fleet:
        from actp.fleet import admin

        text = admin.rotate_token(fleet, name, until)
    else:
        server = load_settings(config).require_server()
        text, devices = tokens.rotate_token(server, name, expires=until, keep_devices=keep_devices)
    click.echo(text)
    note(f"Rotated token {name}. The old secret no longer works. Copy the new one now.")
    if devices and not keep_devices:
        note(f"Revoked its devices, since its old secret could pair them: {', '.join(devices)}.")


@command.command()
@config_option
def generate(config: str | None) -> None:
    """Print a fresh token and its hash, and store nothing."""
    text = tokens.generate_token()
    click.echo(text)
    note(f"To use it, add an entry to server.tokens with hash: {tokens.hash_token(text)}")
