"""The steps of `actp up` and `actp down`. They block, and raise ActpError."""

import os
import shlex
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from actp import __version__
from actp.client.offers import fetch_offers
from actp.config import remote_store
from actp.config.names import short_name
from actp.config.remotes import find_remote
from actp.config.saved_remote import SavedRemote
from actp.config.schema import Settings
from actp.config.settings import load_settings
from actp.config.setup import machine_name
from actp.config.ssh_url import SCHEME, SshAddress, parse_ssh_url
from actp.config.tokens import hash_token
from actp.errors import ActpError
from actp.hosts import bundle, messages, tools
from actp.hosts.probe import Host, numbers, probe
from actp.hosts.shell import Shell

Progress = Callable[[str], None]  # gets a sentence as each step begins
Answer = TypeVar("Answer")

_OUTCOMES = {
    "started": "Started the server.",
    "upgraded": "Upgraded the server. Running turns go on.",
    "running": "The server is running.",
    "kept": "Kept the server that was running, which is from another install of actp.",
}


class Ready(NamedTuple):
    name: str  # of the saved remote
    version: str  # of the host's server
    agents: list[str]
    warnings: list[str]


def up(
    host: str,
    *,
    name: str = "",
    port: int = 0,
    folder: str = "",
    config: str | None = None,
    progress: Progress = lambda words: None,
    terminal: bool = False,
) -> Ready:
    """Sets up `host`, which is [USER@]HOST, an ssh:// URL or a remote's name, and saves it.

    With `terminal`, ssh may ask for a password there. If this fails, what the host had still works.
    """
    settings = load_settings(config)
    name, address = _choose_remote(settings, host, name, port, folder)
    shell = Shell(address, terminal=terminal)
    progress(f"Connecting to {address.host}.")
    facts = probe(shell)
    progress(f"It is {facts.summary}.")
    warnings = _configuration_warnings(shell)
    build = _provide_actp(shell, facts, progress, warnings)
    uploaded = _provide_tools(shell, facts, build, progress, warnings)

    saved = remote_store.load_remotes(settings).get(name)
    start = messages.Start(uploaded, _token_hash(saved), machine_name())
    started = _ask(shell, build, start, messages.Started)
    if started.wrote_settings:
        progress("Wrote its first settings.")
    progress(_OUTCOMES.get(started.outcome, _OUTCOMES["running"]))
    if started.token:
        save = remote_store.edit_remote if saved else remote_store.add_remote
        save(settings, SavedRemote(name=name, url=address.url), started.token)
        progress(f"Saved it as the remote {name}, with a token.")
    fetch_offers(name, config=config)  # the way that every later command takes
    return Ready(name, started.version, started.agents, warnings + started.warnings)


def down(
    name: str, *, purge: bool = False, config: str | None = None, terminal: bool = False
) -> messages.Stopped:
    """Stops the server of a saved remote. `purge` also removes what `up` made, on both machines."""
    shell = Shell(saved_address(name, config), terminal=terminal)
    stopped = _ask(shell, "", messages.Stop(purge), messages.Stopped)
    if purge:
        remote_store.remove_remote(load_settings(config), name)
    shell.login.close()
    return stopped


def saved_address(name: str, config: str | None) -> SshAddress:
    remote = find_remote(name, config)
    if remote is None or not remote.url.startswith(SCHEME):
        problem = f"{name} is not reached by ssh" if remote else f"no remote is saved as {name}"
        raise ActpError(f"{problem}. Name one that `actp up` set up; see `actp remote list`.")
    return parse_ssh_url(remote.url)


def _choose_remote(
    settings: Settings, host: str, name: str, port: int, folder: str
) -> tuple[str, SshAddress]:
    """The name to save the host under, and its address. A saved host keeps both."""
    remotes = remote_store.load_remotes(settings)
    saved = remotes.get(host)
    url = saved.url if saved and saved.url.startswith(SCHEME) else host
    user, _, bare_host = host.rpartition("@")
    try:
        given = (
            parse_ssh_url(url)
            if url.startswith(SCHEME)
            else SshAddress(bare_host.strip("[]"), user)
        )
        folder = folder.rstrip("/") or given.folder
        address = SshAddress(given.host, given.user, port or given.port, folder).checked()
    except ValueError as error:
        raise ActpError(f"{error}. A port goes in --port.") from None
    known = [each.name for each in remotes.values() if each.url == address.url]
    name = name or (host if host in known else next(iter(known), _default_name(address.host)))
    remote_store.check_name(name)
    if name in remotes and name not in known:
        raise ActpError(
            f"the remote {name} is already saved as {remotes[name].url}. Give this one another "
            f"name with --name, or first run `actp remote remove {name}`."
        )
    return name, address


def _default_name(host: str) -> str:
    is_address = ":" in host or host.replace(".", "").isdecimal()
    return short_name(host, "host") if is_address else host.partition(".")[0].replace("+", "-")


def _token_hash(saved: SavedRemote | None) -> str:
    with suppress(ActpError):  # a token that is lost is replaced
        if saved and (token := saved.token()):
            return hash_token(token)
    return ""


def _configuration_warnings(shell: Shell) -> list[str]:
    if not (command := shell.login.setting("remotecommand")):
        return []
    return [
        f"Your ssh configuration has `RemoteCommand {command}` for this host, which actp skips. "
        "If it switches to another user or machine, agents do not run there."
    ]


def _provide_actp(shell: Shell, host: Host, progress: Progress, warnings: list[str]) -> str:
    """Returns the folder of the actp that the host is to use."""
    if numbers(host.build) > numbers(__version__):
        newer = f"{shell.host} has actp {host.build.split()[0]}, which is newer than {__version__}"
        if not host.current:
            raise ActpError(f"{newer} but no longer runs. Upgrade actp here, and try again.")
        warnings.append(f"{newer}. It was kept; upgrade actp on this machine too.")
        return host.current
    if host.current and host.build == bundle.build_id():
        return host.current
    if not host.python:
        try:
            python = _send_tool(shell, host, "python", progress)
        except ActpError as error:
            advice = "Or install Python 3.11 or newer on the host, and try again."
            raise ActpError(f"{error}\n{advice}") from None
        host = host._replace(python=f"{python}/bin/python3", python_version=tools.PYTHON_VERSION)
    progress(f"Packing actp {__version__} for it.")
    return _send(shell, host, "actp", bundle.make, progress)


def _provide_tools(
    shell: Shell, host: Host, build: str, progress: Progress, warnings: list[str]
) -> dict[str, str]:
    """Returns the folder of each tool that was uploaded. The server can run without them."""
    uploaded = {}
    for name in _ask(shell, build, messages.Inspect(), list[str]):
        if tool := tools.TOOLS.get(name):  # a newer host may know of more
            try:
                uploaded[name] = _send_tool(shell, host, name, progress)
            except ActpError as error:
                warnings.append(
                    f"The host has no recent {tool.title}, and {tool.purpose}. Install it there, "
                    f"or run `actp up` again once this is solved: {error}"
                )
    return uploaded


def _send_tool(shell: Shell, host: Host, name: str, progress: Progress) -> str:
    tool = tools.TOOLS[name]
    progress(f"Fetching a private {tool.title} for it, since {tool.purpose}.")
    return _send(shell, host, name, partial(tools.make, name), progress)


def _send(
    shell: Shell, host: Host, kind: str, make: Callable[[Path, Host, str], None], progress: Progress
) -> str:
    """Uploads what `make` makes to a new folder on the host, and returns that."""
    destination = f"{host.programs}/{kind}-{os.urandom(4).hex()}"
    with tempfile.TemporaryDirectory(prefix="actp-up-") as scratch:
        make(Path(scratch), host, destination)
        progress(f"Copying {_megabytes(Path(scratch))} MB to {destination}.")
        shell.upload(Path(scratch), destination)
    return destination


def _megabytes(folder: Path) -> int:
    sizes = {status.st_ino: status.st_size for status in map(Path.lstat, folder.rglob("*"))}
    return round(sum(sizes.values()) / 1e6)


def _ask(shell: Shell, build: str, question: messages.Question, answer: type[Answer]) -> Answer:
    """Asks the actp in the folder `build`; with none, the one in use."""
    folder = shlex.quote(build) if build else '"$ACTP_HOME/programs/current"'
    argument = shlex.quote(msgspec.json.encode(question).decode())
    output = shell.run(
        f"python={folder}/bin/python\n"
        '[ -x "$python" ] || fail "actp is not installed in $ACTP_HOME"\n'
        f'cd; exec "$python" -I -m actp.hosts.manage {argument}'
    )
    try:
        return msgspec.json.decode(output, type=answer)
    except msgspec.DecodeError as error:
        raise ActpError(f"cannot read the answer of the actp on {shell.host}: {error}") from None
