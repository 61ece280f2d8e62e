"""What a sandboxed agent gets to see. docs/reference/sandbox.md is the specification."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import filterfalse

import actp
from actp.agents import guarded, homes, listing, mcp_command, programs, withheld
from actp.agents.git import private, watch
from actp.agents.launch import Launch
from actp.config import copies
from actp.config.catalog import SETUP_SCRIPT, credential_names, preset_of
from actp.config.harnesses import CATALOG_VARIABLE, Harness
from actp.config.home import home, in_home
from actp.config.names import short_name
from actp.config.schema import Agent, ServerSettings, Token
from actp.errors import ActpError
from actp.system import bubblewrap, meter
from actp.system.bubblewrap import Cover, View
from actp.system.links import Untrusted, inside, links_to, resolve

TRIAL_SECONDS = 20
MEMORY_SHARE = 1 / 2  # of the machine's memory, for one sandbox by default
TMP_SHARE = 1 / 8  # for its /tmp, and again for its /dev/shm
BASIC_VARIABLES = ("PATH", "LANG", "LANGUAGE", "TERM", "TZ", "SHELL")
CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS")
# In actp's own folder. No workspace may lie in one.
AGENTS_FOLDERS = ("homes", "agents", "runtimes", "copies")
WAY_OUT = "or make a token with `--no-sandbox`, which is as good as a shell"


def problem(*, host_network: bool = False) -> str:
    """Why no sandbox works on this machine, or "". Blocks while it tries one."""
    try:
        _run_trial(host_network)
    except ActpError as error:
        return str(error)
    return ""


@cache  # Failures are not cached, so a repair needs no restart.
def _run_trial(host_network: bool) -> None:
    argv = bubblewrap.command(View(host_network=host_network), ["/bin/sh", "-c", ":"], "/")
    try:
        done = subprocess.run(
            argv, env={}, input=b"", capture_output=True, timeout=TRIAL_SECONDS, check=False
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise ActpError(f"a trial sandbox failed: {type(error).__name__}") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        raise ActpError("; ".join(lines[-3:]) or f"bwrap exited with code {done.returncode}")


def check(
    server: ServerSettings,
    settings_path: str,
    agent: Agent,
    folders: Sequence[str],
    token: Token | None = None,
) -> None:
    """Raises ActpError unless a sandbox would confine `agent` to the token's `folders`. Blocks."""
    if reason := problem(host_network=agent.sandbox_network == "host"):
        raise ActpError(
            f"this token's agents must run in a sandbox, and none works on the server: {reason}. "
            f"Fix that, {WAY_OUT}."
        )
    own = _own_paths(server, settings_path)
    untrusted = _agent_writable(server, settings_path)
    granted = token.granted(server) if token else server.workspaces
    configured = [resolve(workspace.path, untrusted) for workspace in granted]
    for folder in filterfalse(_is_copy, folders):
        if reason := _why_not_writable(folder, server, own):
            raise ActpError(
                f"no sandbox can confine an agent to {folder}, since that {reason}. "
                f"Give the token a narrower workspace, {WAY_OUT}."
            )
        if not _in_any(folder, configured):
            raise ActpError(
                f"the way to {folder} has changed, or passes a link inside another workspace, "
                "which an agent could have made. If you mean that folder, give the workspace its "
                "real path in the settings."
            )


def look_ahead(
    server: ServerSettings, settings_path: str, places: Iterable[tuple[str, str]]
) -> None:
    """Does now what would make each user's first sandbox in each folder slow to start. Blocks."""
    own = _own_paths(server, settings_path)
    for user, folder in places:
        if not _why_not_writable(folder, server, own):
            listing.remember_all(folder)
            found = guarded.find(folder, (), ())
            if len(found.repositories) <= guarded.MAX_PINS:
                private.prepare_ahead(user, found.repositories)


def _is_copy(folder: str) -> bool:
    return copies.holding(copies.root(), folder) == folder


def _why_not_writable(folder: str, server: ServerSettings, own: list[str]) -> str:
    """Why no sandbox may write there, or ""."""
    links = [link for path in filter(os.path.exists, own) for link in links_to(path)]
    for path in [*map(os.path.realpath, own), *links]:
        if inside(path, folder):
            return f"holds {path}"
    ours = [server.state_dir, *map(in_home, AGENTS_FOLDERS)]
    for path in map(os.path.realpath, ours):
        if inside(folder, path):
            return f"lies in {path}"
    return ""


def _workspaces(server: ServerSettings) -> list[str]:
    return [os.path.realpath(workspace.path) for workspace in server.workspaces]


def _agent_writable(server: ServerSettings, settings_path: str) -> Untrusted:
    """A test of whether a sandboxed agent could have written a path.

    That is any path in a workspace, except in those that no sandbox gets, such as the home folder.
    """
    own = _own_paths(server, settings_path)
    written = [
        folder for folder in _workspaces(server) if not _why_not_writable(folder, server, own)
    ]
    written.append(copies.root())
    return lambda real: _in_any(real, written)


def _own_paths(server: ServerSettings, settings_path: str) -> list[str]:
    """The paths that must stay out of reach: changing one, or a link to it, escapes a sandbox."""
    paths = homes.real_home(), home(), server.state_dir, server.log_dir, server.tokens_file
    fleet = server.fleet  # its login lets whoever reads it act as any of the fleet's tokens here
    login = [fleet.password_file, fleet.credentials_file, fleet.tls_key] if fleet else []
    optional = filter(None, [server.tls_key, os.environ.get(CATALOG_VARIABLE), *login])
    return [os.path.abspath(path) for path in (*paths, settings_path, *optional)]


def confine(
    launch: Launch,
    server: ServerSettings,
    settings_path: str,
    agent: Agent,
    user: str,
    folders: Sequence[str],
    token: Token | None = None,
    credentials: dict[str, str] | None = None,
    run: str = "run",
    run_sockets: str = "",
) -> Launch:
    """Wraps `launch` in a sandbox that can write only in `folders`. Blocks. Raises ActpError.

    The caller owes `watch` its calls for that `run`.
    """
    check(server, settings_path, agent, folders, token)
    untrusted = _agent_writable(server, settings_path)
    env = _environment(agent, launch.env)
    env |= _git_identity(user, token)
    present = list(filter(os.path.isdir, folders))
    start = os.path.realpath(launch.cwd)
    start = start if _in_any(start, present) else bubblewrap.HOME
    try:
        view = View(write=present, run_sockets=run_sockets)
        view.hide += map(os.path.realpath, _own_paths(server, settings_path))
        _add_readable(view, server, agent, launch.argv, env, untrusted)
        repositories = _guard(view, server, env.get("PATH", ""))
        view.read += filter(os.path.isdir, map(copies.objects_of, filter(_is_copy, present)))
        if not all(map(_is_copy, present)):  # no Git outside a sandbox uses a copy's own settings
            writable = [*_workspaces(server), *map(os.path.realpath, [home(), server.state_dir])]
            record = watch.record_path(server.state_dir, run)
            watch.begin(record, view, user, repositories, writable, _project_settings(server))
        _limit(view, agent)
        view.home = homes.sandbox_home(user, agent, launch.env, untrusted)
        confined = Launch(list(launch.argv), env, start)
        withheld.apply(
            confined,
            view,
            agent,
            owners_env=launch.env,
            offered_values=credentials or {},
            untrusted=untrusted,
            meter=meter.path_of(server.state_dir, token.account if token else ""),
        )
        return Launch(bubblewrap.command(view, confined.argv, start), confined.env, os.sep)
    except (OSError, RuntimeError) as error:  # the second is a loop of links
        raise ActpError(f"cannot prepare its sandbox: {error}") from None


def _limit(view: View, agent: Agent) -> None:
    if sys.platform != "linux":
        raise ActpError("actp has a sandbox only on Linux")
    view.host_network = agent.sandbox_network == "host"
    view.reachable = agent.sandbox_reach
    view.processes = agent.sandbox_processes
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = agent.sandbox_memory
    view.memory_bytes = int(machine * MEMORY_SHARE) if memory is None else memory
    view.tmp_bytes = int(machine * TMP_SHARE) if agent.sandbox_tmp is None else agent.sandbox_tmp


def _git_identity(user: str, token: Token | None) -> dict[str, str]:
    default = f"{user} <{short_name(user, 'user')}@actp.invalid>"
    name, _, email = ((token and token.git_author) or default).rpartition(" <")
    return {
        f"GIT_{role}_{part}": value
        for role in ("AUTHOR", "COMMITTER")
        for part, value in (("NAME", name), ("EMAIL", email.removesuffix(">")))
    }


def _add_readable(
    view: View,
    server: ServerSettings,
    agent: Agent,
    argv: list[str],
    env: dict[str, str],
    agent_writable: Untrusted,
) -> None:
    """Adds the agent's program and its `sandbox_read` to `view`, and hides other workspaces."""
    path = env.get("PATH", "")
    workspaces = _workspaces(server)
    ours = [own for own in _our_code(path) if not any(inside(w, own) for w in workspaces)]

    def untrusted(real: str) -> bool:
        return agent_writable(real) and not _in_any(real, ours)

    view.hide += [workspace for workspace in workspaces if not _in_any(workspace, view.write)]
    needed = programs.needed_by([*argv, *_commands(agent, path)], path, untrusted)
    needed.update(each for each in mcp_command.files() if programs.is_trusted(each, untrusted))
    view.read += [each for each in needed if os.path.realpath(each) not in view.hide]
    named = [*agent.sandbox_read, *(env.get(name, "") for name in CERTIFICATE_VARIABLES)]
    view.read += [each for each in named if programs.is_trusted(each, untrusted)]


def _guard(view: View, server: ServerSettings, path: str) -> set[str]:
    """Makes read-only whatever in the writable folders could later run outside the sandbox.

    Returns the Git directories there.
    """
    commands = [word for agent in server.agents for word in _commands(agent, path)]
    run_outside = [*_our_code(path), *programs.needed_by(commands, path), *path.split(os.pathsep)]
    for entry in filter(os.path.isabs, path.split(os.pathsep)):
        if not os.path.exists(entry) and _in_any(os.path.realpath(entry), view.write):
            raise ActpError(
                f"{entry} is on the server's PATH and does not exist, so an agent could make it "
                "and have its programs run outside the sandbox. Create it, or take it off the PATH."
            )
    absolute = set(filter(os.path.isabs, run_outside))
    repositories: set[str] = set()
    for folder in view.write:
        found = guarded.find(folder, absolute, _project_settings(server), is_copy=_is_copy(folder))
        for each in found.read_only:
            if any(inside(other, each) for other in view.write):
                view.read.append(each)  # a cover would make that workspace read-only too
            else:
                view.covers.append(Cover(each, each))
        view.covers += [Cover(each, each, "link") for each in found.links]
        view.pin += found.pinned()
        view.placeholders |= found.placeholders
        repositories |= found.repositories
    if (count := max(len(set(view.pin)), len(view.placeholders))) > guarded.MAX_PINS:
        raise ActpError(
            f"there are too many repositories in {', '.join(view.write)} for a sandbox: "
            f"{count:,} folders need protecting, and the limit is {guarded.MAX_PINS:,}. "
            f"Give the token a narrower workspace, {WAY_OUT}."
        )
    return repositories


def _project_settings(server: ServerSettings) -> set[str]:
    names = {name for agent in server.agents for name in preset_of(agent).project_settings}
    return {SETUP_SCRIPT, *names}


@cache  # The code that runs stays where it was loaded from.
def _our_code(path: str) -> list[str]:
    found = [*programs.needed_by([sys.executable], path), os.path.dirname(actp.__file__)]
    return list(map(os.path.realpath, found))


def _in_any(path: str, folders: Iterable[str]) -> bool:
    return any(inside(path, folder) for folder in folders)


def _commands(agent: Agent, path: str) -> list[str]:
    names = os.path.expanduser(agent.command), preset_of(agent).cli
    return [*(shutil.which(name, path=path) or "" for name in names if name), *agent.args]


def _environment(agent: Agent, env: dict[str, str]) -> dict[str, str]:
    preset = preset_of(agent)
    # HOME is for the keeper. The sandbox sets its own, and the agent's settings move with it.
    names = {"HOME", *BASIC_VARIABLES, *CERTIFICATE_VARIABLES, *credential_names(agent), *agent.env}
    names.update(agent.inherit_env if isinstance(agent, Harness) else ())
    names -= {preset.config_variable, preset.login_variable}
    return {name: value for name, value in env.items() if name in names or name.startswith("LC_")}
