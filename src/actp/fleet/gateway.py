"""`actp gateway`: one URL for every host.

It checks the token, picks the host, and passes the request on without the token. From there the
client's socket is the host's: the gateway moves bytes, and reads no frame.
"""

import asyncio
import hmac
import logging
import socket
import ssl
import time
from contextlib import AsyncExitStack
from functools import partial
from urllib.parse import quote, urlencode

from aiohttp import web

from actp import __version__
from actp.addons import metrics, usage
from actp.addons.metrics import Family
from actp.config.fleet import FleetToken
from actp.config.schema import Nats
from actp.config.tokens import hash_token
from actp.doors.acp_http import CONNECTION_HEADER
from actp.doors.acp_websocket import TOKEN_PROTOCOL, protocol_token
from actp.errors import Refused
from actp.fleet.directory import ANY_AGENT, Directory
from actp.fleet.paging import JoinedPage
from actp.net import listening
from actp.net.http import Handler, bearer, json_response, refusals
from actp.net.socket import offered_protocols
from actp.server import api, auth
from actp.system import processes
from actp.system.background import in_background
from actp.wire import codecs
from actp.wire.jsontext import Json, value

log = logging.getLogger(__name__)
routes = web.RouteTableDef()

DIRECTORY = web.AppKey("directory", Directory)
WITH_METRICS = web.AppKey("with_metrics", bool)
CALLER = web.RequestKey("caller", FleetToken)
LIST_SECONDS = 10.0  # for a host to send its agents or sessions
PROTOCOLS = "Sec-WebSocket-Protocol"
STREAMS_PATH = "/actp/v1/streams"
LINK_ID = "Actp-Link-Id"
ID_HEADERS = (LINK_ID, CONNECTION_HEADER)  # to clients these are HOST.ID, and so lead back there
STAND_IN = TOKEN_PROTOCOL + "fleet"  # for a token among the subprotocols, which a door may echo
NOT_PASSED_ON = (
    "Authorization",
    "Proxy-Authorization",
    "Cookie",
    PROTOCOLS,
    *ID_HEADERS,
    "Content-Length",
    "Content-Encoding",
    "Transfer-Encoding",
    "Expect",
)


async def serve(
    settings: Nats,
    address: tuple[str, int],
    tls: ssl.SSLContext | None,
    pin: str,
    *,
    with_metrics: bool,
) -> None:
    """Run until a signal. Raises ActpError if the gateway cannot start."""
    directory = Directory(settings)
    stop = asyncio.Event()
    processes.on_signals({"SIGINT": stop.set, "SIGTERM": stop.set})
    middlewares = [refusals, Gate().check]
    app = web.Application(middlewares=middlewares, client_max_size=codecs.MAX_FRAME_BYTES)
    app[DIRECTORY] = directory
    app[WITH_METRICS] = with_metrics
    app.add_routes([web.get("/health", api.health), *routes])
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(directory.bus.reconnecting())
        await directory.bus.first_attempt()
        url = await stack.enter_async_context(listening.listen(app, *address, tls))
        stack.callback(directory.streams.end_all)
        await stack.enter_async_context(in_background(directory.streams.keep_time()))
        log.info("listening on %s", url + (pin and f"#sha256={pin}"))
        await stop.wait()


class Gate(auth.Gate):
    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path != "/health":
            text = bearer(request) or protocol_token(request)
            text = text or (request.query.get("tkn", "") if request.path == "/ahp" else "")
            tokens = await request.app[DIRECTORY].store.tokens.refresh() if text else {}
            digest = hash_token(text).encode()
            found = [t for t in tokens.values() if hmac.compare_digest(t.hash.encode(), digest)]
            if not found or found[0].expired(time.time()):
                await self.refuse(request)
            request[CALLER] = found[0]
        return await handler(request)


# Lists, which join every host's


async def _fetch(
    request: web.Request, host: str, key: str, query: dict[str, str]
) -> list[Json] | None:
    """The list under `key` in a host's answer. None if it is offline."""
    stream = await request.app[DIRECTORY].open(request[CALLER], host)
    if stream is None:
        return None
    ours, theirs = socket.socketpair()
    await asyncio.get_running_loop().connect_accepted_socket(lambda: stream, theirs)
    reader, writer = await asyncio.open_connection(sock=ours)
    target = f"{request.path}?{urlencode(query, errors='replace')}"
    stream.data_received(f"GET {target} HTTP/1.0\r\n\r\n".encode())
    try:
        answer = await asyncio.wait_for(reader.read(), LIST_SECONDS)
    except OSError:
        return None
    finally:
        writer.close()
    body = value(answer.partition(b"\r\n\r\n")[2])
    if not isinstance(body, dict):
        return None
    listed = body.get(key)
    rows = listed if isinstance(listed, list) else []
    return [row if isinstance(row, dict) else {"id": row} for row in rows]


async def _gather(
    request: web.Request, key: str, field: str, query: dict[str, str] | None = None
) -> tuple[list[Json], list[str]]:
    """Every host's rows, with `field` as HOST.AGENT, and the hosts that are offline.

    With `?agent=NAME`, only the host that a link to NAME would reach, whose agent is then NAME.
    """
    directory = request.app[DIRECTORY]
    token = request[CALLER]
    query = dict(query or {})  # for each host
    plain = {}  # the name that was asked for, by HOST.AGENT
    if name := request.query.get("agent"):
        host, agent = await directory.locate(token, name)
        hosts = [host]
        plain = {f"{host}.{agent}": name}
        query["agent"] = agent
    else:
        hosts = await directory.hosts_of(token)
    answers = await asyncio.gather(*(_fetch(request, host, key, query) for host in hosts))
    if name and answers[0] is None:
        raise await directory.offline(token, host, agent)
    found = []
    offline = []
    for host, rows in zip(hosts, answers, strict=True):
        if rows is None:
            offline.append(host)
        for row in rows or []:
            full = f"{host}.{row.get(field)}"
            found.append(row | {field: plain.get(full, full), "host": host})
    return found, offline


@routes.get("/api/v1/info")
async def info(request: web.Request) -> web.Response:
    about = {"version": __version__, "wireVersions": list(codecs.CODECS)}
    return json_response(about | {"sandboxed": request[CALLER].sandboxed})


@routes.get("/metrics")
async def fleet_metrics(request: web.Request) -> web.Response:
    """Covers the hosts that the token may reach."""
    directory = request.app[DIRECTORY]
    token = request[CALLER]
    metrics.check_allowed(request.app[WITH_METRICS], token, "start the gateway with --metrics")
    reports = await directory.reports(await directory.hosts_of(token))
    online: metrics.Values = {(host,): bool(report) for host, report in reports.items()}
    links: metrics.Values = {(host,): report.links for host, report in reports.items() if report}
    turns: metrics.Values = {(host,): report.turns for host, report in reports.items() if report}
    return metrics.response(
        [
            Family("info", "The gateway's version.", ("version",), {(__version__,): 1}),
            Family("gateway_connections", "Open relays.", (), {(): len(directory.streams)}),
            Family("host_online", "1 if the host answers.", ("host",), online),
            Family("host_links", "Attached links.", ("host",), links),
            Family("host_turns", "Running turns.", ("host",), turns),
        ]
    )


@routes.get("/api/v1/sessions")
async def sessions(request: web.Request) -> web.Response:
    live = request.query.get("live") == "true"
    page = JoinedPage(api.list_query(request), api.page_limit(request), live)
    rows, offline = await _gather(request, "sessions", "agent", page.host_parameters())
    return json_response(page.join(rows) | {"offline": offline})


@routes.get("/api/v1/usage")
async def usage_report(request: web.Request) -> web.Response:
    names = usage.grouping(request)
    query = {key: request.query[key] for key in ("by", "since") if key in request.query}
    rows, offline = await _gather(request, "usage", "agent", query)
    return json_response(usage.join(names, rows) | {"offline": offline})


@routes.get("/api/v1/agents")
async def agents(request: web.Request) -> web.Response:
    rows, offline = await _gather(request, "agents", "id")
    return json_response({"agents": await _plain_names(request, rows) + rows, "offline": offline})


@routes.get("/agent/v1/harnesses")
async def harnesses(request: web.Request) -> web.Response:
    rows, _ = await _gather(request, "configured", "id")
    rows += await _plain_names(request, rows)
    return json_response({"configured": sorted(row["id"] for row in rows)})


async def _plain_names(request: web.Request, rows: list[Json]) -> list[Json]:
    """Each agent once more without its host: as on the host that the user keeps, if any."""
    if request.query.get("agent"):
        return []
    kept = await request.app[DIRECTORY].assigned_hosts(request[CALLER])
    plain: dict[str, Json] = {}
    for row in rows:
        agent = row["id"].partition(".")[2]
        if kept.get(agent, row["host"]) == row["host"]:
            plain.setdefault(agent, row | {"id": agent, "host": kept.get(agent)})
    return list(plain.values())


# Everything else goes to one host


@routes.get("/actp/v1/agents/{agent}/link")
@routes.get(STREAMS_PATH)
@routes.route("*", "/api/v1/agents/{agent}/{rest:.+}")
@routes.route("*", "/acp/{agent}")
@routes.get("/acp/{agent}/ws")
@routes.get("/agent/v1/acp")
@routes.get("/ahp")
async def relay(request: web.Request) -> web.StreamResponse:
    directory = request.app[DIRECTORY]
    token = request[CALLER]
    key = "agent" if request.path == STREAMS_PATH else "harness"
    name = request.match_info.get("agent") or request.query.get(key) or ANY_AGENT
    host, agent = await directory.locate(token, name, _named_host(request))
    body = await request.read() if request.can_read_body and request.method != "GET" else b""
    head = _head(request, agent, len(body))
    stream = await directory.open(token, host)
    if stream is None:
        raise await directory.offline(token, host, agent)
    transport = request.transport
    if transport is None or transport.is_closing():
        stream.end()
        return web.Response(status=400)
    stream.edit_first = partial(_restore, host, TOKEN_PROTOCOL + protocol_token(request))
    http = transport.get_protocol()
    transport.set_protocol(stream)
    stream.connection_made(transport)
    stream.data_received(head + body)
    await asyncio.shield(stream.ended)
    http.connection_lost(None)  # so that aiohttp writes nothing more
    return web.Response()


def _named_host(request: web.Request) -> str:
    """The host of the request's link. If it has none, the one in `?host=`. Raises Refused."""
    if (link_id := request.headers.get(LINK_ID)) and not link_id.rpartition(".")[0]:
        raise Refused(410, "link_gone", "this link was not opened through a gateway")
    given = link_id or request.headers.get(CONNECTION_HEADER, "")
    return given.rpartition(".")[0] or request.query.get("host", "")


def _head(request: web.Request, agent: str, size: int) -> bytes:
    """The request as its host should see it: with that host's names, and no token."""
    path = request.rel_url.raw_path.split("/")
    if "agent" in request.match_info:
        path[2 if path[1] == "acp" else 4] = quote(agent, safe="")
    query = [
        (key, agent if key == "harness" else item)
        for key, item in request.query.items()
        if key not in ("tkn", "host")
    ]
    headers = request.headers.copy()
    for key in NOT_PASSED_ON:
        headers.popall(key, None)
    offered = offered_protocols(request) if PROTOCOLS in request.headers and not size else []
    protocols = [STAND_IN if name.startswith(TOKEN_PROTOCOL) else name for name in offered]
    ids = {key: request.headers.get(key, "").rpartition(".")[2] for key in ID_HEADERS}
    added = {PROTOCOLS: ", ".join(protocols), "Content-Length": size, **ids}
    headers.update({key: str(item) for key, item in added.items() if item})
    target = "/".join(path) + ("?" + urlencode(query, errors="replace") if query else "")
    start = f"{request.method} {target} HTTP/{request.version.major}.{request.version.minor}"
    lines = [start, *(f"{key}: {item}" for key, item in headers.items()), "", ""]
    return "\r\n".join(lines).encode(errors="surrogateescape")


def _restore(host: str, protocol: str, first: bytes) -> bytes:
    """The start of the host's answer, as the client should see it."""
    head, gap, rest = first.partition(b"\r\n\r\n")
    for key in ID_HEADERS:
        head = head.replace(f"\r\n{key}: ".encode(), f"\r\n{key}: {host}.".encode())
    return head.replace(STAND_IN.encode(), protocol.encode(errors="replace")) + gap + rest
