"""`actp doctor`: try everything that the settings name, and say what to fix."""

import asyncio
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import click
from msgspec.structs import replace

from actp.agents import sandbox
from actp.agents.launch import Launch, NotInstalled, base_environment, locate, prepare
from actp.agents.probe import Probe, probe
from actp.cli._common import config_option
from actp.cli.serve import check_start
from actp.client.offers import fetch_offers
from actp.client.text import one_line
from actp.config.catalog import login_hint
from actp.config.remote_store import load_remotes
from actp.config.schema import Agent, ServerSettings, Settings, Token
from actp.config.settings import load_settings, unknown_references
from actp.config.tokens import load_tokens
from actp.errors import ActpError, install_extra
from actp.system import bubblewrap

CHECKS_AT_ONCE = 3

# A check returns what it found, or raises ActpError.
Check = tuple[str, Callable[[], str]]


class _AgentNotReady(ActpError):
    """An agent's failure, which starts with its status in place of FAIL."""


@click.command()
@config_option
def command(config: str | None) -> None:
    """Check the settings, agents, folders and remotes.

    It reads the settings, tokens and certificate, starts each agent and waits 10 s for its answer,
    tries the sandbox, and asks each saved remote for its agents. It prints a line for each check,
    and exits 1 if any failed. It installs nothing.

    An agent that is ready may still need a login, since agents say so only when a session starts.
    """
    from concurrent.futures import ThreadPoolExecutor

    settings = load_settings(config)
    absent = "" if os.path.exists(settings.path) else " (no such file, so the defaults apply)"
    click.echo(one_line(f"config: ok {settings.path}{absent}"))
    checks = [*_server_checks(settings), *_remote_checks(settings, config)]
    failed = []
    with ThreadPoolExecutor(CHECKS_AT_ONCE) as pool:
        started = [(label, pool.submit(check)) for label, check in checks]
        for label, outcome in started:
            try:
                found = outcome.result()
            except ActpError as error:
                found = str(error) if isinstance(error, _AgentNotReady) else f"FAIL {error}"
                failed.append(label)
            click.echo(one_line(f"{label}: {found}"))
    if failed:
        raise ActpError(f"these checks failed: {', '.join(failed)}")


def _server_checks(settings: Settings) -> Iterator[Check]:
    if (server := settings.server) is None:
        yield "server", lambda: "not configured"
        return
    env = base_environment(server)
    yield "agent PATH", lambda: env["PATH"]
    yield "tokens", partial(_check_tokens, server)
    yield "start", partial(_check_start, settings)
    if server.tls_cert:
        yield "certificate", partial(_check_certificate, server)
    for workspace in server.workspaces:
        yield f"workspace {workspace.name}", partial(_check_folder, workspace.path)
    for agent in server.agents:
        yield f"agent {agent.id}", partial(_check_agent, server, agent, env)
    yield "sandbox", partial(_check_sandbox, server, settings.path, env)
    for key in ("workspaces", "agents"):
        if not getattr(server, key):
            yield key, lambda: "none yet; no session can start until the settings list one"


def _remote_checks(settings: Settings, config: str | None) -> Iterator[Check]:
    for remote in load_remotes(settings).values():
        yield f"remote {remote.name}", partial(_check_remote, remote.name, remote.url, config)


def _check_tokens(server: ServerSettings) -> str:
    tokens = load_tokens(server).values()
    if not tokens:
        return "0 (make one with `actp token create --name NAME`)"
    warnings = [f"{token.name}: {text}" for token in tokens for text in _warnings(server, token)]
    return f"{len(tokens)} (warning: {'; '.join(warnings)})" if warnings else str(len(tokens))


def _warnings(server: ServerSettings, token: Token) -> Iterator[str]:
    yield from dict.fromkeys(problem for _, problem in unknown_references(server, token))
    if token.expired(time.time()):
        yield "expired"
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", token.hash):
        yield "its hash is not 64 hex digits, so it matches no token"
    if token.notify and not find_spec("apprise"):
        yield f"no notification is sent until you {install_extra('notify')}"
    elif token.notify:
        from actp.addons.notify import unreadable

        yield from unreadable(token.notify)


def _check_start(settings: Settings) -> str:
    check_start(settings)
    return f"ok {settings.require_server().listen}"


def _check_certificate(server: ServerSettings) -> str:
    from actp.net.tls import server_context

    server_context(server.tls_cert, server.tls_key)
    return f"ok {server.tls_cert}"


def _check_folder(path: str) -> str:
    if not os.path.isdir(path):
        raise ActpError(f"{path} is not a folder. Create it, or correct the workspace's path.")
    if not os.access(path, os.R_OK | os.X_OK):
        raise ActpError(f"{path} cannot be read by this user. Check its permissions.")
    return f"ok {path}"


def _check_agent(server: ServerSettings, agent: Agent, env: dict[str, str]) -> str:
    try:
        launch = prepare(server, agent, None, env)
    except NotInstalled as error:
        return str(error)
    except ActpError as error:
        raise _AgentNotReady(f"unavailable: {error}") from None
    result = _probe(launch)
    found = f"{result.status} ({launch.argv[0]})"
    if result.status == "ready":
        return found
    reason = login_hint(agent) if result.status == "auth_required" else result.error
    raise _AgentNotReady(f"{found}: {reason}")


def _probe(launch: Launch) -> Probe:
    return asyncio.run(probe(launch))


def _check_sandbox(server: ServerSettings, settings_path: str, env: dict[str, str]) -> str:
    """Start in a sandbox each agent that a token would run in one."""
    tokens = [token for token in load_tokens(server).values() if token.sandboxed]
    if not tokens:
        reason = sandbox.problem()
        return f"none works here, and no token needs one: {reason}" if reason else "ok"
    tried = set()
    for token, agent in itertools.product(tokens, server.agents):
        if token.may_use(agent.id):
            folders = [os.path.realpath(workspace.path) for workspace in token.granted(server)]
            try:
                sandbox.check(server, settings_path, agent, folders, token)
            except ActpError as error:
                raise ActpError(f"token {token.name}: {error}") from None
            if agent.id not in tried and (launch := _located(server, agent, env)):
                # Read-only workspaces and no user's home, so that the trial changes nothing.
                reader = replace(agent, sandbox_read=agent.sandbox_read + folders)
                confined = sandbox.confine(launch, server, settings_path, reader, "", ())
                _start_in(confined, agent)
                tried.add(agent.id)
    started = ", ".join(sorted(tried)) or "no agent"
    return f"ok ({started} started in it). Here {'; '.join(bubblewrap.unenforced())}"


def _located(server: ServerSettings, agent: Agent, env: dict[str, str]) -> Launch | None:
    try:
        return locate(server, agent, None, env)
    except ActpError:
        return None  # the agent's own check says why


def _start_in(confined: Launch, agent: Agent) -> None:
    if (result := _probe(confined)).status == "unavailable":
        raise ActpError(
            f"agent {agent.id} does not start in it: {result.error}. If it lacks a file, "
            "add that to its `sandbox_read`."
        )


def _check_remote(name: str, url: str, config: str | None) -> str:
    offers = fetch_offers(name, config=config)
    agents = ", ".join(f"{offer.id} {offer.status}" for offer in offers)
    return f"ok {url} ({agents or 'no agents'})"
