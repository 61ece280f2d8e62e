"""The agents and workspaces that a server offers to a token."""

from typing import Any

import msgspec

from actp.client import api, sessions, target
from actp.errors import ActpError


class _Workspace(msgspec.Struct):
    name: str
    default: bool = False


class Offer(msgspec.Struct, rename="camel"):
    id: str
    name: str = ""
    status: str = "unknown"
    auth_hint: str | None = None
    error: str | None = None
    workspaces: list[_Workspace] | None = None


class _Answer(msgspec.Struct):
    agents: list[Offer] | None


def fetch_offers(server: str, *, may_ask: bool = True, **target_flags: Any) -> list[Offer]:
    """With `may_ask`, ssh may ask for a password in the terminal."""
    resolved = target.resolve(server, **target_flags)
    if not may_ask:
        resolved.never_ask()
    answer = api.get_json(resolved, "/api/v1/agents", "agents")
    sessions.name_offline_hosts(answer)
    try:
        offers = msgspec.convert(answer, _Answer).agents or []
    except msgspec.ValidationError:
        raise ActpError(f"no actp server answers at {resolved.url}. Check the URL.") from None
    if not offers and answer.get("offline"):
        raise ActpError("no host that is online has an agent for this token. Try again later.")
    return offers
