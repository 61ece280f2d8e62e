"""What the dashboard shows. Each view gives HTML: a tab's page, a dialog, or a part of one."""

import json
import os
import re
import time
from collections.abc import Callable, Container, Mapping
from concurrent.futures import Future
from contextlib import suppress

from actp import __version__, pages
from actp.agents import install, sandbox
from actp.client.offers import Offer, fetch_offers
from actp.config import setup
from actp.config.catalog import PRESETS, Preset, preset_of
from actp.config.home import absolute, settings_path
from actp.config.remote_store import load_remotes
from actp.config.schema import EVERY, ServerSettings
from actp.config.tokens import load_tokens
from actp.desktop.jobs import outcome
from actp.desktop.machine import Machine, address, shortened
from actp.errors import ActpError
from actp.system import autostart, program
from actp.system.shell import command_line
from actp.wire.addresses import is_loopback

PACKAGE = "actp.desktop"
REMOTE_FRESH_SECONDS = 10.0
REMOTE_WAIT_SECONDS = 0.2  # a slower remote is shown as being asked
SHOWN_SESSIONS = 50
SUGGESTED_FOLDERS = 50
_PROGRAMS = ("actp", "bwrap", "cloudflared", "npm")
# A remote's name that may go into a command: no shell, terminal or option parser acts on it.
_PLAIN_NAME = re.compile(r"\w[\w .:/+-]*")
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))

Query = Mapping[str, str]
View = Callable[[Machine, Query], str]
VIEWS: dict[str, View] = {}


def view(function: View) -> View:
    VIEWS[function.__name__] = function
    return function


def render(template: str, /, **values: object) -> str:
    helpers = {each.__name__: each for each in (ago, capitalized, count, shortened, span)}
    pages.environment(PACKAGE).globals.update(helpers)  # so that imported macros have them too
    return pages.render(PACKAGE, template, now=time.time(), **values)


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def span(seconds: float) -> str:
    for unit, unit_seconds in _UNITS:
        if seconds >= unit_seconds:
            return count(round(seconds / unit_seconds), unit)
    return "under a minute"


def capitalized(message: str) -> str:
    """Messages start in lower case, for the command line. Paths and programs' names stay so."""
    word = message.partition(" ")[0]
    return message[0].upper() + message[1:] if word.isalpha() and word not in _PROGRAMS else message


def ago(moment: float) -> str:
    seconds = time.time() - moment
    return f"{span(seconds)} ago" if seconds >= 60 else "Just now"


def _page(machine: Machine, template: str, **values: object) -> str:
    server = machine.settings().server
    status = machine.status()
    where = address(server, status) if server and status else None
    return render(template, machine=machine, server=server, status=status, address=where, **values)


# Tabs


@view
def share(machine: Machine, query: Query) -> str:
    if (server := machine.settings().server) is None:
        values = {"name": setup.machine_name(), "reach": _reach(ServerSettings())}
        return _page(machine, "setup.html", presets=_presets(machine), **values)
    runtimes = install.runtimes(machine.environment())
    absent = {(r.name, PRESETS[r.name].command) for r in runtimes if r.state == "installable"}
    return _page(machine, "share.html", tokens=load_tokens(server), absent=absent)


@view
def tokens(machine: Machine, query: Query) -> str:
    server = machine.settings().server
    found = load_tokens(server).values() if server else ()
    by_family = sorted(found, key=lambda token: (token.parent or token.name, token.parent))
    return _page(machine, "tokens.html", tokens=by_family, every=EVERY)


@view
def activity(machine: Machine, query: Query) -> str:
    return _page(machine, "activity.html", shown=SHOWN_SESSIONS)


@view
def remotes(machine: Machine, query: Query) -> str:
    settings = machine.settings()
    installed = program.installed_command(machine.search_path())
    saved = load_remotes(settings).values()
    asked = [(remote, _look_up_offers(machine, remote.name)) for remote in saved]
    deadline = time.monotonic() + REMOTE_WAIT_SECONDS
    cards = []
    for remote, lookup in asked:
        offers, error = outcome(lookup, max(0.0, deadline - time.monotonic()))
        usable = [offer for offer in offers or [] if _PLAIN_NAME.fullmatch(offer.id)]
        agents = [_agent_card(machine, remote.name, offer, installed) for offer in usable]
        answer = {"answered": offers is not None, "error": error}
        own = all(remote.name != other.name for other in settings.remotes)
        cards.append({"remote": remote, "agents": agents, "editable": own} | answer)
    return _page(machine, "remotes.html", cards=cards, installed=installed)


@view
def settings(machine: Machine, query: Query) -> str:
    installed = program.installed_command(machine.search_path())
    values = {"autostart": autostart.is_enabled(), "installed": installed, "version": __version__}
    return _page(machine, "settings.html", **values)


def _config(machine: Machine) -> str | None:
    return None if machine.path == settings_path() else machine.path


def _look_up_offers(machine: Machine, remote: str) -> Future[list[Offer]]:
    def fetch() -> list[Offer]:
        return fetch_offers(remote, config=_config(machine))

    return machine.lookups.get(("remote", remote), fetch, REMOTE_FRESH_SECONDS)


def _agent_card(machine: Machine, remote: str, offer: Offer, installed: str) -> dict[str, object]:
    """A remote agent, and the command that an ACP client runs for it."""
    args = [f"{offer.id}@{remote}"]
    folder = ""
    if offer.workspaces:  # the default one, or else the first
        folder = max(offer.workspaces, key=lambda workspace: workspace.default).name
    if _PLAIN_NAME.fullmatch(folder):  # the folder that a client sends means nothing on the server
        args += ["--cwd", f"actp://{folder}"]
    if config := _config(machine):
        args += ["--config", config]
    argv = [installed, *args] if installed else [*program.own_command(), *args]
    return {
        "offer": offer,
        "command": command_line(["actp", *args] if installed else argv),
        "json": json.dumps({"command": argv[0], "args": argv[1:]}, indent=2),
    }


def _presets(machine: Machine, shared: Container[str] = ()) -> dict[str, dict[str, Preset]]:
    """The agents that are here, and those that actp can install; but not the `shared` commands."""
    here = {key: PRESETS[key] for key in install.presets_here(machine.environment())}
    commands = {preset.command for preset in here.values()}
    more = {}
    for key, preset in PRESETS.items():
        if preset.packages and preset.command not in commands:
            commands.add(preset.command)
            more[key] = preset
    return {
        group: {key: preset for key, preset in presets.items() if preset.command not in shared}
        for group, presets in (("here", here), ("more", more))
    }


def _reach(server: ServerSettings) -> dict[str, object]:
    host, port = server.address
    direct = "local" if is_loopback(host) else "network"
    choice = direct if server.tunnel.mode == "off" else server.tunnel.mode
    return {"choice": choice, "port": port, "token_env": server.tunnel.token_env}


# Dialogs, and parts


@view
def add_agent(machine: Machine, query: Query) -> str:
    shared = [preset_of(agent).command for agent in machine.server().agents]
    return render("dialogs/add_agent.html", presets=_presets(machine, shared))


@view
def add_folder(machine: Machine, query: Query) -> str:
    return render("dialogs/add_folder.html")


@view
def change_address(machine: Machine, query: Query) -> str:
    return render("dialogs/change_address.html", reach=_reach(machine.server()))


@view
def create_token(machine: Machine, query: Query) -> str:
    return render("dialogs/create_token.html", server=machine.server(), problem=sandbox.problem())


@view
def remote(machine: Machine, query: Query) -> str:
    saved = load_remotes(machine.settings()).get(query.get("name", ""))
    if "name" in query and not saved:
        raise ActpError("that remote has been removed")
    return render("dialogs/remote.html", remote=saved)


@view
def folders(machine: Machine, query: Query) -> str:
    """The folders that complete a path as it is typed."""
    parent, prefix = os.path.split(query.get("path") or os.path.join("~", ""))
    names = []
    with suppress(OSError, ValueError), os.scandir(absolute(parent)) as entries:
        names = [
            entry.name for entry in entries if entry.name.startswith(prefix) and entry.is_dir()
        ]
    if not prefix:
        names = [name for name in names if not name.startswith(".")]
    shown = sorted(names) if parent else []
    paths = [os.path.join(parent, name) for name in shown[:SUGGESTED_FOLDERS]]
    return render("folders.html", paths=paths)
