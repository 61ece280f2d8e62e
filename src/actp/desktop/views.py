"""What the dashboard shows. Each view gives HTML: a tab's page, a dialog, or a part of one."""

import json
import os
import sys
import time
from collections.abc import Callable, Container, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlencode

from actp import __version__, pages
from actp.agents import install, sandbox
from actp.client import api
from actp.client.offers import Offer, fetch_offers
from actp.config import setup
from actp.config.catalog import PRESETS, Preset, preset_of
from actp.config.home import absolute, default_home, home
from actp.config.names import is_plain_name
from actp.config.remote_store import load_remotes
from actp.config.schema import EVERY, ServerSettings, Token
from actp.config.tokens import load_tokens
from actp.desktop import copies
from actp.desktop.address import reach_of
from actp.desktop.jobs import outcome
from actp.desktop.machine import Machine, shortened
from actp.desktop.state import State
from actp.errors import ActpError
from actp.system import autostart, program
from actp.system.shell import command_line

PACKAGE = "actp.desktop"
REMOTE_FRESH_SECONDS = 10.0
REPORT_FRESH_SECONDS = 3.0
LOOKUP_WAIT_SECONDS = 0.2  # a slower answer is shown as being asked for
SHOWN_SESSIONS = 20  # besides those at work
SHOWN_USAGE_ROWS = 100
SUGGESTED_FOLDERS = 50
_PROGRAMS = ("actp", "bwrap", "cloudflared", "npm", "ssh")
# What a remote's names may hold in a command: no shell, terminal or option parser acts on it.
_PUNCTUATION = " .:/+-"
_AT_WORK = ("waiting", "running", "checking", "preparing", "queued")
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))

Query = Mapping[str, str]
View = Callable[[Machine, Query], str]
VIEWS: dict[str, View] = {}


def view(function: View) -> View:
    VIEWS[function.__name__] = function
    return function


def render(template: str, /, **values: object) -> str:
    helpers: dict[str, object] = {
        each.__name__: each for each in (ago, capitalized, count, shortened, span)
    }
    helpers["is_folder"] = os.path.isdir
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


def _page(machine: Machine, state: State, template: str, **values: object) -> str:
    return render(template, machine=machine, state=state, **values)


def _tokens(state: State) -> tuple[list[Token], str]:
    """Each followed by its paired devices; or else what is wrong with their file."""
    try:
        found = load_tokens(state.server).values() if state.server else ()
    except ActpError as error:
        return [], str(error)
    return sorted(found, key=lambda token: (token.parent or token.name, token.parent)), ""


def _report(machine: Machine, state: State, path: str) -> tuple[dict[str, Any] | None, str]:
    """A slow answer of the admin API, as `outcome` gives it."""
    if not state.status:
        return None, ""

    def fetch() -> dict[str, Any]:
        return api.get_json(machine.admin().target, path)

    return outcome(machine.lookups.get(path, fetch, REPORT_FRESH_SECONDS), LOOKUP_WAIT_SECONDS)


# Tabs


@view
def share(machine: Machine, query: Query) -> str:
    state = machine.state()
    if not (state.server or state.mistake):
        values = {"name": setup.machine_name(), "reach": reach_of(ServerSettings())}
        return _page(machine, state, "setup.html", presets=_presets(machine), **values)
    runtimes = install.runtimes(machine.environment())
    absent = {(r.name, PRESETS[r.name].command) for r in runtimes if r.state == "installable"}
    needs_token = not any(_tokens(state))
    return _page(machine, state, "share.html", needs_token=needs_token, absent=absent)


@view
def tokens(machine: Machine, query: Query) -> str:
    state = machine.state()
    found, error = _tokens(state)
    return _page(machine, state, "tokens.html", tokens=found, error=error, every=EVERY)


@view
def activity(machine: Machine, query: Query) -> str:
    state = machine.state()
    listed = state.status["sessions"] if state.status else []
    # After an upgrade, the server may still be one that has no jobs.
    known = [{"progress": each["state"], "hasJob": False} | each for each in listed]
    at_work = [each for kind in _AT_WORK for each in known if each["progress"] == kind]
    others = [each for each in known if each["progress"] not in _AT_WORK]
    shown = at_work + others[:SHOWN_SESSIONS]
    listing, error = _report(machine, state, copies.LIST_PATH)
    every_copy = listing["copies"] if listing else []
    values = {
        "more": len(known) > len(shown),
        "at_work": _AT_WORK,
        "place": partial(copies.place, every_copy),
        "copies": copies.measured(machine, every_copy) if listing else None,
        "copy_count": len(every_copy),
        "copies_error": error,
    }
    return _page(machine, state, "activity.html", sessions=shown, **values)


@view
def usage(machine: Machine, query: Query) -> str:
    state = machine.state()
    chosen = {"by": query.get("by", "user"), "since": query.get("since", "30d")}
    asked = {key: value for key, value in chosen.items() if value}
    report, error = _report(machine, state, f"/api/v1/usage?{urlencode(asked)}")
    recent = state.status["sessions"] if state.status else []
    titles = {(each["agent"], each["id"]): each["title"] for each in recent}
    values = {"report": report, "error": error, "shown": SHOWN_USAGE_ROWS, "titles": titles}
    return _page(machine, state, "usage.html", chosen=chosen, **values)


@view
def remotes(machine: Machine, query: Query) -> str:
    state = machine.state()
    installed = program.installed_command(machine.search_path())
    saved = load_remotes(state.settings).values()
    asked = [(remote, _look_up_offers(machine, remote.name)) for remote in saved]
    deadline = time.monotonic() + LOOKUP_WAIT_SECONDS
    cards = []
    for remote, lookup in asked:
        offers, error = outcome(lookup, max(0.0, deadline - time.monotonic()))
        usable = [offer for offer in offers or [] if is_plain_name(offer.id, _PUNCTUATION)]
        agents = [_agent_card(machine, remote.name, offer, installed) for offer in usable]
        answer = {"answered": offers is not None, "error": error}
        own = all(remote.name != other.name for other in state.settings.remotes)
        cards.append({"remote": remote, "agents": agents, "editable": own} | answer)
    setups = dict(machine.ssh_setups)
    return _page(machine, state, "remotes.html", cards=cards, installed=installed, setups=setups)


@view
def settings(machine: Machine, query: Query) -> str:
    installed = program.installed_command(machine.search_path())
    values = {"autostart": autostart.is_enabled(), "installed": installed, "version": __version__}
    return _page(machine, machine.state(), "settings.html", **values)


def _look_up_offers(machine: Machine, remote: str) -> Future[list[Offer]]:
    def fetch() -> list[Offer]:
        return fetch_offers(remote, may_ask=False, config=machine.config)

    return machine.lookups.get(("remote", remote), fetch, REMOTE_FRESH_SECONDS)


def _agent_card(machine: Machine, remote: str, offer: Offer, installed: str) -> dict[str, object]:
    """A remote agent, and the command that an ACP client runs for it."""
    args = [f"{offer.id}@{remote}"]
    folder = ""
    if offer.workspaces:  # the default one, or else the first
        folder = max(offer.workspaces, key=lambda workspace: workspace.default).name
    if is_plain_name(folder, _PUNCTUATION):  # a client's own folder means nothing on the server
        args += ["--cwd", f"actp://{folder}"]
    if machine.config:
        args += ["--config", machine.config]
    argv = [installed, *args] if installed else [*program.own_command(), *args]
    command = command_line(["actp", *args] if installed else argv)
    entry: dict[str, object] = {"command": argv[0], "args": argv[1:]}
    if home() != default_home():  # where the remote and its token are saved
        entry["env"] = {"ACTP_HOME": home()}
        command = _with_home(command)
    return {"offer": offer, "command": command, "json": json.dumps(entry, indent=2)}


def _with_home(command: str) -> str:
    if sys.platform == "win32":
        return f'set "ACTP_HOME={home()}" && {command}'
    return f"{command_line(['env', f'ACTP_HOME={home()}'])} {command}"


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
    reach = reach_of(machine.server())
    return render("dialogs/change_address.html", reach=reach, state=machine.state())


@view
def rename_folder(machine: Machine, query: Query) -> str:
    for workspace in machine.server().workspaces:
        if workspace.name == query.get("name"):
            return render("dialogs/rename_folder.html", workspace=workspace)
    raise ActpError("that folder is no longer shared")


@view
def ssh_remote(machine: Machine, query: Query) -> str:
    failed = machine.ssh_setups.get(query.get("host", ""))
    return render("dialogs/ssh_remote.html", given=failed.given if failed else {})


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
        # Not `is_dir`, which raises for a link that cannot be followed.
        names = [e.name for e in entries if e.name.startswith(prefix) and os.path.isdir(e)]
    if not prefix:
        names = [name for name in names if not name.startswith(".")]
    shown = sorted(names) if parent else []
    paths = [os.path.join(parent, name) for name in shown[:SUGGESTED_FOLDERS]]
    return render("folders.html", paths=paths)
