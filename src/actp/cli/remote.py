"""`actp remote`: the servers that this machine knows by name."""

import sys

import click

from actp.cli._common import config_option, note, print_table, say, target_options
from actp.cli._defaults import as_words
from actp.cli.bridge import parse_defaults
from actp.config.remote_store import add_remote, load_remotes, remove_remote, save_defaults
from actp.config.remotes import find_remote
from actp.config.saved_remote import EVERY_AGENT, LONGEST_TOKEN_CHARS, SavedRemote
from actp.config.settings import load_settings
from actp.errors import ActpError
from actp.system.shell import command_line


@click.group()
def command() -> None:
    """Save servers under a name, for AGENT@NAME."""


@command.command()
@click.argument("name")
@click.argument("url")
@click.option(
    "--token-stdin",
    is_flag=True,
    help="Read the token from stdin, or ask for it. It goes to the keychain or a private file.",
)
@target_options
def add(
    name: str,
    url: str,
    token_stdin: bool,
    config: str | None,
    token_env: str | None,
    token_file: str | None,
    insecure: bool,
) -> None:
    """Save the server at URL as NAME.

    This does not connect; `actp agents NAME` does. --token-env and --token-file are read at every
    use. With no token flag, the remote uses ACTP_TOKEN.
    """
    settings = load_settings(config)
    wanted = SavedRemote(
        name=name,
        url=url,
        token_env=token_env or "",
        token_file=token_file or "",
        insecure=insecure,
    )
    remote = add_remote(settings, wanted, _read_token() if token_stdin else None)
    find_remote(name, config)  # Fills the cache, so that the first bridge starts quickly too.
    note(f"Saved remote {name} (token: {remote.token_source}). Next: actp agents {name}")
    try:
        remote.token()
    except ActpError as error:
        say(f"Warning: it cannot be used yet: {error}")
    if not (token_stdin or token_env or token_file):
        note(
            "No token was saved, so ACTP_TOKEN must hold it. To save one, run "
            f"`actp remote remove {name}`, and add it again with --token-stdin."
        )


def _read_token() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("Token", hide_input=True, err=True)).strip()
    return sys.stdin.buffer.readline(LONGEST_TOKEN_CHARS).decode("utf-8-sig", "replace").strip()


@command.command("list")
@config_option
def list_remotes(config: str | None) -> None:
    """List the saved servers and where their tokens are."""
    remotes = load_remotes(load_settings(config)).values()
    rows = [(remote.name, remote.url, remote.token_source) for remote in remotes]
    print_table(("NAME", "URL", "TOKEN"), rows)
    if not remotes:
        note("No remote is saved. Save one with `actp remote add NAME URL --token-stdin`.")


@command.command(context_settings={"ignore_unknown_options": True})
@click.argument("server", metavar="[AGENT@]NAME")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@click.option("--clear", is_flag=True, help="Forget the saved flags.")
@config_option
def defaults(server: str, flags: tuple[str, ...], clear: bool, config: str | None) -> None:
    """Save flags that commands for this remote get by default.

    FLAGS are the bridge's, such as --model opus, and replace those saved before. With AGENT@, they
    are for that agent alone. Without FLAGS, the saved ones are printed.
    """
    agent, _, name = server.rpartition("@")
    if clear and flags:
        raise ActpError("give flags or --clear, not both.")
    if clear or flags:
        words = as_words(parse_defaults(list(flags)))
        save_defaults(load_settings(config), name, agent or EVERY_AGENT, words)
    remote = find_remote(name, config)
    if remote is None:
        raise ActpError(f"there is no remote {name!r}; `actp remote list` shows the names")
    rows = [(key, command_line(words)) for key, words in remote.defaults.items()]
    if rows:
        print_table(("AGENT", "FLAGS"), rows)
    else:
        note(f"Remote {name} has no saved flags.")


@command.command()
@click.argument("name")
@config_option
def remove(name: str, config: str | None) -> None:
    """Forget a server, and the token that actp stored for it."""
    remove_remote(load_settings(config), name)
    note(f"Removed remote {name}.")
