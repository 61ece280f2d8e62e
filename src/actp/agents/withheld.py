"""Keeps the owner's keys and login out of a sandbox, and points its agent at a key proxy."""

import json
import os
import re
import secrets

import msgspec

from actp.agents import logins, offered, owner_keys
from actp.agents.launch import Launch
from actp.agents.overlay import SandboxOverlay
from actp.agents.owner_keys import SHORTEST_SECRET_CHARACTERS, Key, Owner
from actp.config import catalog
from actp.config.harnesses import Harness
from actp.config.schema import Agent
from actp.errors import ActpError
from actp.system.bubblewrap import View
from actp.system.key_listener import ADDRESS_MARK, LOOPBACK, ROUTE_VARIABLE
from actp.system.links import Untrusted, inside
from actp.wire.jsontext import dig
from actp.wire.key_route import Route

MAX_STAND_IN_BYTES = 100_000  # it travels as one argument
PLACEHOLDER_BYTES = 24
WITHHELD = "withheld"
PROXY_URL = f"http://{ADDRESS_MARK}"

_CLAUDE_ACCOUNT_SETTING = re.compile(
    rb'"(apiKeyHelper|CLAUDE_CODE_OAUTH_TOKEN|ANTHROPIC_(API_KEY|AUTH_TOKEN|BASE_URL))"'
)
_BASE_URL = re.compile(r"https?://[^\s/?#]+(/[!-~]*)?")
_OUTGOING_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_ROOT_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE")
_CODEX_SCRIPT = (
    b'#!/bin/sh\nexec "$ACTP_CODEX_WITH_KEY" "$@" -c "$ACTP_CODEX_PROVIDER" -c "$ACTP_CODEX_URL"\n'
)


def apply(
    launch: Launch,
    view: View,
    agent: Agent,
    *,
    owners_env: dict[str, str],
    offered_values: dict[str, str],
    untrusted: Untrusted,
    meter: str,
) -> None:
    """Gives a sandboxed `launch` the account that it runs on. Raises ActpError or OSError.

    In order of preference: its client's key, its user's own login, the owner's key by proxy.
    """
    preset = catalog.known_preset(agent) or catalog.preset_of(agent)
    # A harness's catalog names each variable that it gets, and has no `share_login`.
    shares_login = agent.share_login or isinstance(agent, Harness)
    owner = Owner(preset, owners_env, untrusted, shares_login=shares_login)
    try:
        key = owner_keys.find(owner)
    except ValueError as error:
        raise ActpError(f"cannot look for the key of agent {agent.id}: {error}") from None
    if not shares_login:
        for name in (*preset.keys, *preset.secret_variables, *agent.credentials):
            owner.variable(name, owners_env)
    own_login = logins.settle(view.home, agent, owner) or isinstance(agent, logins.LoginCommand)
    for name in owner.key_variables:
        launch.env.pop(name, None)
    overlay = SandboxOverlay(agent, view.home, untrusted)
    if key is None or own_login or _is_replaced(key, owner, offered_values):
        offered.apply(launch, agent, offered_values, overlay)
        _remove_secrets(launch, view, owner, kept=offered_values)
        return
    route = _route(agent, key, owner, meter)
    offered.apply(launch, agent, offered_values | {key.variable: route.placeholder}, overlay)
    _remove_secrets(launch, view, owner, kept=offered_values)
    _point_at_proxy(launch, key, overlay)
    if key.url_variable == "ANTHROPIC_BASE_URL":
        _keep_auto_mode(launch.env, agent, overlay)
    launch.env[ROUTE_VARIABLE] = msgspec.json.encode(route).decode()


def _is_replaced(key: Key, owner: Owner, offered_values: dict[str, str]) -> bool:
    """Whether the client offers a key, or the very variable that the owner's key came from."""
    if offered_values.keys() & {*owner.preset.keys, *owner.preset.rival_variables}:
        return True
    replaced = filter(None, (owner.env.get(name, "").strip() for name in offered_values))
    return any(secret in header for secret in replaced for header in key.headers.values())


def _route(agent: Agent, key: Key, owner: Owner, meter: str) -> Route:
    if not _BASE_URL.fullmatch(key.base_url):
        raise ActpError(
            f"the model's base URL for agent {agent.id} must be like https://HOST/PATH. "
            "Correct it in the agent's `env` or in its own settings."
        )
    proxies = (*_OUTGOING_PROXIES, "no_proxy")
    return Route(
        placeholder=f"actp-placeholder-{secrets.token_hex(PLACEHOLDER_BYTES)}",
        base_url=key.base_url,
        headers=key.headers,
        query=key.query,
        secrets=_secrets(owner),
        paid_requests=key.paid_requests,
        free_requests=key.free_requests,
        meter=meter,
        environment={
            name: value
            for name, value in owner.env.items()
            if name.lower() in proxies or name in _ROOT_VARIABLES
        },
    )


def _point_at_proxy(launch: Launch, key: Key, overlay: SandboxOverlay) -> None:
    env = launch.env
    if any(name.lower() in _OUTGOING_PROXIES for name in env):
        exempt = env.get("no_proxy") or env.get("NO_PROXY")
        env["no_proxy"] = env["NO_PROXY"] = ",".join(filter(None, [exempt, LOOPBACK]))
    if key.url_variable:
        env[key.url_variable] = PROXY_URL
    if key.provider:
        _point_codex(env, key.provider, overlay)


def _keep_auto_mode(env: dict[str, str], agent: Agent, overlay: SandboxOverlay) -> None:
    """Takes back the variables that change how Claude Code's auto mode checks a command.

    One must stay if the settings that it sees would outrank the placeholder or the address.
    """
    names = {"CLAUDE_CODE_AUTO_MODE_SERVER"}
    if not _CLAUDE_ACCOUNT_SETTING.search(overlay.read(".claude/settings.json")):
        names.add("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST")
    for name in names - agent.env.keys():
        env.pop(name, None)


def _point_codex(env: dict[str, str], provider: str, overlay: SandboxOverlay) -> None:
    """Only its command line outranks its settings, and one script serves all of a user's runs."""
    name = json.dumps(provider)
    env["ACTP_CODEX_PROVIDER"] = f"model_provider={name}"
    if provider == owner_keys.OPENAI:
        env["ACTP_CODEX_URL"] = f'openai_base_url="{PROXY_URL}"'
    else:
        fields = f'name={name}, base_url="{PROXY_URL}", env_key="OPENAI_API_KEY"'
        env["ACTP_CODEX_URL"] = f"model_providers={{{name}={{{fields}}}}}"
    inline = dig(env["CODEX_CONFIG"].encode())
    routing = ("openai_base_url", "model_provider")  # the second also starts `model_providers`
    env["CODEX_CONFIG"] = json.dumps({k: v for k, v in inline.items() if not k.startswith(routing)})
    env["ACTP_CODEX_WITH_KEY"] = env["CODEX_PATH"]
    env["CODEX_PATH"] = overlay.write("codex-by-proxy", _CODEX_SCRIPT, executable=True)


def _secrets(owner: Owner) -> list[str]:
    """The longest first, each also as JSON and TOML would spell it, and without its `Bearer`."""
    found = {*owner.secrets, *(secret.removeprefix("Bearer ") for secret in owner.secrets)}
    found |= {json.dumps(secret)[1:-1] for secret in found}
    long_enough = (secret for secret in found if len(secret) >= SHORTEST_SECRET_CHARACTERS)
    return sorted(long_enough, key=len, reverse=True)


def _remove_secrets(launch: Launch, view: View, owner: Owner, kept: dict[str, str]) -> None:
    """From other variables, from arguments, and from those of the owner's files that it sees."""
    known = _secrets(owner)

    def cleaned(words: str) -> str:
        for secret in known:
            words = words.replace(secret, WITHHELD)
        return words

    launch.env = {
        name: value if name in kept else cleaned(value) for name, value in launch.env.items()
    }
    launch.argv[1:] = map(cleaned, launch.argv[1:])
    visible = [*map(os.path.realpath, view.read), *view.write]
    for path, content in owner.files.items():
        if any(inside(path, shown) for shown in visible):
            words = content.decode(errors="replace")
            if (clean := cleaned(words)) != words:
                fits = len(clean.encode()) <= MAX_STAND_IN_BYTES and "\0" not in clean
                view.stand_ins[path] = clean if fits else ""
