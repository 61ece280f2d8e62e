"""What `actp fleet` and `actp token --fleet` do. They speak to NATS, and need no gateway."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec

from actp.config.fleet import FleetToken
from actp.config.schema import EVERY, Nats, parse_agent_id
from actp.config.tokens import check_token, generate_token, hash_token, new_user
from actp.errors import ActpError
from actp.fleet.directory import ANY_AGENT, Directory, Users
from actp.fleet.store import key_for
from actp.wire.jsontext import Json

P = ParamSpec("P")
R = TypeVar("R")

CONFLICT_MESSAGE = "somebody else changed that just now; try again"


def _command(
    work: Callable[Concatenate[Directory, P], Awaitable[R]],
) -> Callable[Concatenate[Nats, P], R]:
    """Run `work` on a connection of its own. Raises ActpError."""

    def run(settings: Nats, /, *args: P.args, **kwargs: P.kwargs) -> R:
        async def main() -> R:
            fleet = Directory(settings)
            async with fleet.bus.reconnecting():
                await fleet.bus.first_attempt()
                if fleet.bus.problem:
                    raise ActpError(fleet.bus.problem)
                return await work(fleet, *args, **kwargs)

        logging.getLogger("actp.fleet").addHandler(logging.NullHandler())
        return asyncio.run(main())

    return run


@_command
async def _add_token(fleet: Directory, token: FleetToken, *, user_is_given: bool) -> None:
    await fleet.store.make()
    await fleet.store.replicate()
    tokens = fleet.store.tokens
    key = key_for(token.name)
    taken = key in await tokens.refresh()
    # Sessions are on hosts, which may be offline, so any name that was used may own some.
    used_before = tokens.was_deleted(key) or key in await fleet.store.users.refresh()
    if used_before and not user_is_given:
        token.user = new_user(token.name)
    if taken or not await tokens.put(key, token):
        raise ActpError(
            f"there is already a token {token.name!r}. Revoke it, or pick another name."
        )


def create_token(
    settings: Nats, name: str, *, hosts: list[str], lifetime_seconds: float | None, **scope: Any
) -> tuple[str, FleetToken]:
    """Like a server's, but names are not checked: a host that has them may join later."""
    text = generate_token()
    expires = None if lifetime_seconds is None else round(time.time() + lifetime_seconds)
    token = FleetToken(name=name, hash=hash_token(text), hosts=hosts, expires=expires, **scope)
    check_token(token)
    if not hosts:
        raise ActpError('a token needs at least one host, or "*" for all')
    for host in set(hosts) - {EVERY}:
        try:
            parse_agent_id(host)
        except ValueError as error:
            raise ActpError(f"no host can be named {host!r}: {error}") from None
    has_default = EVERY in token.workspaces or token.default_workspace in token.workspaces
    if token.default_workspace and not has_default:
        raise ActpError("the default workspace must be one of the token's workspaces")
    _add_token(settings, token, user_is_given=bool(scope.get("user")))
    return text, token


@_command
async def list_tokens(fleet: Directory) -> list[FleetToken]:
    return list((await fleet.store.tokens.refresh()).values())


@_command
async def revoke_token(fleet: Directory, name: str) -> None:
    if key_for(name) not in await fleet.store.tokens.refresh():
        raise _no_such_token(name)
    if not await fleet.store.tokens.put(key_for(name), None):
        raise ActpError(CONFLICT_MESSAGE)


@_command
async def rotate_token(fleet: Directory, name: str, expires: float | None) -> str:
    """Returns the new secret."""
    token = (await fleet.store.tokens.refresh()).get(key_for(name))
    if token is None:
        raise _no_such_token(name)
    text = generate_token()
    token = msgspec.structs.replace(token, hash=hash_token(text), expires=expires or token.expires)
    if token.expired(time.time()):
        raise ActpError(f"token {name!r} has expired; give it a new life with --expires")
    if not await fleet.store.tokens.put(key_for(name), token):
        raise ActpError(CONFLICT_MESSAGE)
    return text


def _no_such_token(name: str) -> ActpError:
    return ActpError(f"there is no token {name!r}; `actp token list --fleet URL` shows the names")


@_command
async def replicate(fleet: Directory) -> bool:
    return await fleet.store.replicate()


async def _users_by_host(fleet: Directory) -> Users:
    await fleet.store.tokens.refresh()
    await fleet.store.users.refresh()
    return fleet.users_by_host()


@_command
async def status(fleet: Directory) -> list[Json]:
    reports = await fleet.reports(sorted(await fleet.store.hosts.refresh()))
    drained = await fleet.store.drained.refresh()
    users = await _users_by_host(fleet)
    return [
        {"name": host, "online": bool(report), "drained": host in drained}
        | {"users": len(users[host])}
        | (msgspec.structs.asdict(report) if report else {})
        for host, report in reports.items()
    ]


async def _require_host(fleet: Directory, host: str) -> None:
    hosts = await fleet.store.hosts.refresh()
    if host not in hosts:
        raise ActpError(f"there is no host {host!r} (the fleet has: {', '.join(hosts) or 'none'})")


@_command
async def drain(fleet: Directory, host: str, drained: bool) -> list[str]:
    """Returns the users who are assigned to the host."""
    await _require_host(fleet, host)
    await fleet.store.drained.refresh()
    if not await fleet.store.drained.put(host, drained or None):
        raise ActpError(CONFLICT_MESSAGE)
    users = await _users_by_host(fleet)
    return sorted(users[host])


@_command
async def move(fleet: Directory, user: str, host: str) -> list[str]:
    """Returns the agents that moved, which are those that the user can use on `host`."""
    await _require_host(fleet, host)
    report = (await fleet.reports([host]))[host]
    if report is None:
        raise ActpError(f"host {host} is offline")
    users = await fleet.store.users.refresh()
    assigned = users.get(key_for(user))
    if not assigned:
        raise ActpError(f"user {user!r} keeps no host; `actp token list --fleet URL` shows users")
    all_tokens = await fleet.store.tokens.refresh()
    tokens = [token for token in all_tokens.values() if token.user == user]
    views = [report]
    if tokens:
        views = [report.restricted_to(token) for token in tokens if token.may_reach(host)]
    moved = {agent: host for agent in assigned if any(view.offers(agent) for view in views)}
    if not moved:
        agents = ", ".join(_named(assigned)) or "any"
        raise ActpError(
            f"{user} could use none of their agents ({agents}) on {host}. Compare "
            "`actp fleet status` with the hosts and workspaces in `actp token list --fleet URL`."
        )
    if not await fleet.store.users.put(key_for(user), assigned | moved):
        raise ActpError(CONFLICT_MESSAGE)
    return _named(moved)


def _named(assigned: dict[str, str]) -> list[str]:
    return [agent for agent in assigned if agent != ANY_AGENT]


@_command
async def remove(fleet: Directory, host: str) -> None:
    await _require_host(fleet, host)
    if (await fleet.reports([host]))[host]:
        raise ActpError(f"host {host} is online. Stop it, or take `fleet` out of its settings.")
    await fleet.store.drained.purge(host)
    await fleet.store.hosts.purge(host)
