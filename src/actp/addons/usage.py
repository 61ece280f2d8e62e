"""Reports of what turns have used, and the budgets that key proxies enforce."""

import logging
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

import msgspec
from aiohttp import web

from actp.config.values import parse_duration
from actp.core import events
from actp.errors import Refused
from actp.net.http import json_response
from actp.server.auth import Routes
from actp.server.context import TOKEN, Context, context
from actp.server.control import Totals
from actp.server.feature import Feature
from actp.system import meter
from actp.wire.jsontext import Json

log = logging.getLogger(__name__)

routes = Routes()

_GROUPS: dict[str, tuple[str, ...]] = {
    "user": ("user",),
    "agent": ("agent",),
    "session": ("session", "agent", "user"),
}


class _Row(msgspec.Struct, rename="camel"):
    turns: int
    input_tokens: int
    output_tokens: int
    total_tokens: int
    cost: dict[str, float]


def _describe(totals: Totals) -> Json:
    return {
        "turns": totals.turns,
        "inputTokens": totals.input_tokens,
        "outputTokens": totals.output_tokens,
        "cachedTokens": totals.cached_tokens,
        "totalTokens": totals.total_tokens,
        "cost": {currency: round(amount, 6) for currency, amount in sorted(totals.cost.items())},
    }


def _since(request: web.Request) -> float:
    """Raises Refused."""
    if "since" not in request.query:
        return 0.0
    try:
        return time.time() - parse_duration(request.query["since"])
    except ValueError as error:
        raise Refused(400, "bad_request", f"since: {error}") from None


def grouping(request: web.Request) -> tuple[str, ...]:
    """The fields that tell one row from another. Raises Refused for a bad query."""
    _since(request)  # a gateway checks it before it asks its hosts
    names = _GROUPS.get(request.query.get("by", "user"))
    if names is None:
        raise Refused(400, "bad_request", f"by must be one of {', '.join(_GROUPS)}")
    return names


def _report(names: tuple[str, ...], groups: dict[tuple[str, ...], Totals]) -> Json:
    whole = Totals()
    for totals in groups.values():
        whole.merge(totals)
    ranked = sorted(groups.items(), key=lambda group: (-group[1].total_tokens, group[0]))
    rows = [dict(zip(names, key, strict=True)) | _describe(totals) for key, totals in ranked]
    return {"usage": rows, "total": _describe(whole)}


def join(names: tuple[str, ...], rows: list[Json]) -> Json:
    """One report from the rows of several hosts. A row that is not one is left out."""
    groups: defaultdict[tuple[str, ...], Totals] = defaultdict(Totals)
    for row in rows:
        with suppress(msgspec.ValidationError):
            totals = Totals(**msgspec.structs.asdict(msgspec.convert(row, _Row)))
            groups[tuple(str(row.get(name)) for name in names)].merge(totals)
    return _report(names, groups)


@routes.get("/api/v1/usage")
async def report(request: web.Request) -> web.Response:
    """A token gets its own user's, and this machine's commands get everyone's."""
    names = grouping(request)
    token = request.get(TOKEN)
    groups: defaultdict[tuple[str, ...], Totals] = defaultdict(Totals)
    async for part in context(request).control.usage.visible_to(token, _since(request)):
        groups[tuple(getattr(part, name) for name in names)].add(part)
    return json_response(_report(names, groups))


@routes.get("/api/v1/agents/{agent}/sessions/{id}/usage")
async def of_session(request: web.Request) -> web.Response:
    server = context(request)
    agent = request.match_info["agent"]
    session = server.sessions.require(request.get(TOKEN), agent, request.match_info["id"])
    return json_response(_describe(server.control.usage.of_session(session)))


def _set_meter(state_dir: str, event: events.Event) -> None:
    """Tells a token's key proxies its budget, and what it has spent without them."""
    if not isinstance(event, events.SandboxTurnBegan):
        return
    try:
        with meter.opened(meter.path_of(state_dir, event.account)) as reading:
            reading.budget = event.budget
            reading.spent = max(reading.spent, event.spent)
    except OSError as error:
        log.error("cannot give token %s's budget to its key proxies: %s", event.account, error)


def feature(server: Context) -> Feature:
    listener = partial(_set_meter, server.settings.state_dir)
    return Feature(routes=[routes], admin_routes=list(routes), listener=listener)
