"""Reports of what turns have used, and the budgets that key proxies enforce."""

import logging
import time
from collections import defaultdict
from functools import partial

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


@routes.get("/api/v1/usage")
async def report(request: web.Request) -> web.Response:
    """A token gets its own user's, and this machine's commands get everyone's."""
    names = _GROUPS.get(request.query.get("by", "user"))
    if names is None:
        raise Refused(400, "bad_request", f"by must be one of {', '.join(_GROUPS)}")
    token = request.get(TOKEN)
    groups: defaultdict[tuple[str, ...], Totals] = defaultdict(Totals)
    whole = Totals()
    async for part in context(request).control.usage.visible_to(token, _since(request)):
        groups[tuple(getattr(part, name) for name in names)].add(part)
        whole.add(part)
    ranked = sorted(groups.items(), key=lambda group: (-group[1].total_tokens, group[0]))
    rows = [dict(zip(names, key, strict=True)) | _describe(totals) for key, totals in ranked]
    return json_response({"usage": rows, "total": _describe(whole)})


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
