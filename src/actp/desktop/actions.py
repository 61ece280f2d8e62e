"""What the dashboard's buttons do. An action may give the HTML of a dialog to show next."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from urllib.parse import urlencode

from multidict import MultiDict

from actp import pages
from actp.addons.tunnel import download
from actp.agents import install, sandbox
from actp.client import api, sessions
from actp.client.owners import owns_sessions
from actp.config import changes, last_run, remote_store, renaming, setup, tokens, values
from actp.config.home import absolute
from actp.config.saved_remote import SavedRemote
from actp.config.schema import EVERY, ServerSettings
from actp.desktop import address, copies
from actp.desktop.jobs import Job
from actp.desktop.machine import Machine
from actp.desktop.views import render
from actp.errors import ActpError
from actp.hosts import setup as hosts
from actp.system import autostart, program
from actp.wire.jsontext import value

Form = MultiDict[str]
Action = Callable[[Machine, Form], str | None]
ACTIONS: dict[str, Action] = {}


def action(function: Action) -> Action:
    ACTIONS[function.__name__] = function
    return function


def _required(form: Form, name: str) -> str:
    if not (text := form.get(name, "")):
        raise ActpError(f"the {name} is missing")
    return text


def _required_list(form: Form, name: str) -> list[str]:
    if not (chosen := [text for text in form.getall(name, []) if text]):
        raise ActpError(f"choose at least one {name}")
    return chosen


# Sharing


@action
def set_up(machine: Machine, form: Form) -> None:
    presets = [changes.known_preset(key) for key in _required_list(form, "agent")]
    folders = [_folder(text) for text in _required_list(form, "folder")]
    wanted = address.with_reach(ServerSettings(), _reach(form))
    name = form.get("name", "")
    setup.write_server_settings(
        machine.path, folders=folders, presets=presets, listen=wanted.listen, name=name
    )
    changes.set_address(machine.path, wanted.listen, wanted.tunnel)
    start(machine, form)


@action
def start(machine: Machine, form: Form) -> None:
    with suppress(ActpError):  # the page shows `machine.start_error`
        machine.start()


@action
def stop(machine: Machine, form: Form) -> None:
    machine.admin().stop()


@action
def restart(machine: Machine, form: Form) -> None:
    machine.admin().restart()


@action
def change_address(machine: Machine, form: Form) -> None:
    address.change(machine, _reach(form))


def _reach(form: Form) -> address.Reach:
    return address.Reach(_required(form, "reach"), form.get("port", ""), form.get("variable", ""))


def _folder(text: str) -> str:
    if not os.path.isabs(os.path.expanduser(text)):
        raise ActpError(f"write the whole path of {text}, such as {os.path.join('~', text)}")
    return absolute(text)


@action
def add_agent(machine: Machine, form: Form) -> None:
    for key in _required_list(form, "agent"):
        changes.add_agent(machine.path, key)


@action
def remove_agent(machine: Machine, form: Form) -> None:
    changes.remove_agent(machine.path, _required(form, "id"))


@action
def check_agents(machine: Machine, form: Form) -> None:
    machine.check_agents()


@action
def add_folder(machine: Machine, form: Form) -> None:
    changes.add_workspace(machine.path, _folder(_required(form, "folder")))


@action
def rename_folder(machine: Machine, form: Form) -> None:
    old = _required(form, "old")
    renaming.rename_workspace(machine.path, old, _required(form, "name"), machine.status)


@action
def remove_folder(machine: Machine, form: Form) -> None:
    changes.remove_workspace(machine.path, _required(form, "name"))


# Installing


@action
def install_runtime(machine: Machine, form: Form) -> None:
    preset = changes.known_preset(_required(form, "preset"))

    def work(job: Job) -> None:
        install.install(preset, machine.environment(), job.report)
        machine.check_agents()

    machine.jobs.start(preset, work)


@action
def install_cloudflared(machine: Machine, form: Form) -> None:
    def work(job: Job) -> None:
        def progress(done: int, total: int | None) -> None:
            job.note = f"downloaded {done >> 20} MB"
            job.fraction = done / total if total else None

        download.install(progress)

    machine.jobs.start("cloudflared", work)


@action
def install_command(machine: Machine, form: Form) -> str | None:
    path = program.install_command(machine.search_path())
    if program.installed_command(machine.search_path()):
        return None
    return render("dialogs/path_advice.html", folder=os.path.dirname(path))


@action
def start_at_login(machine: Machine, form: Form) -> None:
    autostart.set_enabled(form.get("on") == "yes", machine.path)


# Tokens


@action
def create_token(machine: Machine, form: Form) -> str:
    server = machine.server()
    limited = form.get("access") != "all"
    folders = _required_list(form, "folder") if limited else [w.name for w in server.workspaces]
    no_sandbox = limited and "unboxed" in form
    agents = _required_list(form, "agent")
    if limited and not no_sandbox:
        _check_sandbox(machine.path, server, agents, folders)
    text, token = tokens.create_token(
        server,
        _required(form, "name"),
        agents=[EVERY] if set(agents) == {agent.id for agent in server.agents} else agents,
        workspaces=folders if limited else [EVERY],
        default_workspace=next(iter(folders), ""),
        user=form.get("user", ""),
        lifetime_seconds=values.parse_duration(form["expires"]) if form.get("expires") else None,
        sandbox=False if no_sandbox else None,
        owns_sessions=partial(owns_sessions, machine.settings()),
    )
    new_user = not form.get("user") and token.user != token.name
    where = machine.state().address
    return render(
        "dialogs/new_token.html", text=text, token=token, address=where, new_user=new_user
    )


def _check_sandbox(path: str, server: ServerSettings, agents: list[str], names: list[str]) -> None:
    if sandbox.problem():
        raise ActpError("no sandbox works on this machine. To go without one, tick that box.")
    folders = [os.path.realpath(w.path) for w in server.workspaces if w.name in names]
    try:
        for agent in filter(None, map(server.agent, agents)):
            sandbox.check(server, path, agent, folders)
    except ActpError as error:
        raise ActpError(str(error).replace(sandbox.WAY_OUT, "or choose Everything")) from None


@action
def revoke_token(machine: Machine, form: Form) -> None:
    last_run.revoke_despite_mistakes(machine.path, _required(form, "name"))


@action
def pair(machine: Machine, form: Form) -> str:
    path = "/pair?" + urlencode({"token": _required(form, "name")})
    offer = value(api.request(machine.admin().target, "POST", path))
    return render("dialogs/pair.html", offer=offer, qr=pages.qr_svg(offer["url"]))


# Activity


@action
def end_link(machine: Machine, form: Form) -> None:
    machine.admin().end_link(_required(form, "id"))


@action
def end_turn(machine: Machine, form: Form) -> None:
    api.request(machine.admin().target, "POST", _session_path(form) + "/cancel")


@action
def remove_session(machine: Machine, form: Form) -> None:
    api.request(machine.admin().target, "DELETE", _session_path(form))


@action
def remove_copy(machine: Machine, form: Form) -> None:
    """`force` is given only if the page has warned of work, so newer work is not lost unseen."""
    path = copies.path_of(_required(form, "area"), _required(form, "name"))
    query = "?force" if form.get("force") else ""
    try:
        api.request(machine.admin().target, "DELETE", path + query)
    finally:
        machine.lookups.forget(copies.LIST_PATH)
        machine.lookups.forget(path)


def _session_path(form: Form) -> str:
    return sessions.session_path({"agent": _required(form, "agent"), "id": _required(form, "id")})


# Remotes


@action
def add_remote(machine: Machine, form: Form) -> None:
    remote_store.add_remote(machine.settings(), _remote(form), _required(form, "token"))
    machine.lookups.forget(("remote", form["name"]))


@action
def add_ssh_remote(machine: Machine, form: Form) -> None:
    host = _required(form, "host")

    def work(job: Job) -> None:
        job.given = form
        ready = hosts.up(
            host,
            name=form.get("name", ""),
            folder=form.get("path", ""),
            config=machine.config,
            progress=job.report,
        )
        job.warnings = ready.warnings
        machine.lookups.forget(("remote", ready.name))

    machine.ssh_setups.start(host, work)


@action
def dismiss_ssh_setup(machine: Machine, form: Form) -> None:
    machine.ssh_setups.pop(_required(form, "host"), None)


@action
def edit_remote(machine: Machine, form: Form) -> None:
    remote_store.edit_remote(machine.settings(), _remote(form), form.get("token") or None)
    machine.lookups.forget(("remote", form["name"]))


@action
def remove_remote(machine: Machine, form: Form) -> None:
    remote_store.remove_remote(machine.settings(), _required(form, "name"))


def _remote(form: Form) -> SavedRemote:
    return SavedRemote(
        name=_required(form, "name"), url=_required(form, "url"), insecure="insecure" in form
    )
