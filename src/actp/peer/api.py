"""The HTTP API: the node, its link, its peers and its skills."""

import msgspec
from aiohttp import web

from actp import __version__
from actp.errors import Refused
from actp.net.http import json_response
from actp.peer import frames, message_api, requests, stream, task_api, tasks
from actp.peer.card import ACP_VERSION
from actp.peer.identity import parse_link
from actp.peer.network import Network
from actp.peer.node import Node, Peer
from actp.peer.requests import NETWORK, Id, node_of, query_int
from actp.wire.jsontext import Json, value

MAX_SKILLS_PAGE = 200

routes = web.RouteTableDef()


class _Connect(msgspec.Struct):
    link: str
    name: Id | None = None


class _Rename(msgspec.Struct):
    name: Id


class _Constraints(msgspec.Struct, omit_defaults=True):
    file_size_bytes: int = 0
    input_mode: str = ""


class _SkillQuery(msgspec.Struct):
    skill_id: str | None = None
    constraints: _Constraints = msgspec.field(default_factory=_Constraints)


def make_app(network: Network, token: str) -> web.Application:
    middleware = requests.middleware(network.node, token)
    app = web.Application(middlewares=[middleware], client_max_size=requests.MAX_BODY_BYTES)
    app[NETWORK] = network
    app.add_routes([*message_api.routes, *stream.routes, *task_api.routes, *routes])
    return app


def _session_id(network: Network) -> str:
    return f"sess_{network.identity.pin[:12]}"


def _latest_card(node: Node) -> object:
    latest = max(node.peers.values(), key=lambda p: p.record.connected_at or "", default=None)
    return latest and value(node.facts.get(latest.card_fact))


@routes.get("/.well-known/acp.json")
@routes.get("/card")
async def card(request: web.Request) -> web.Response:
    network = request.app[NETWORK]
    return json_response(network.card | {"self": network.card, "peer": _latest_card(network.node)})


@routes.get("/status")
async def status(request: web.Request) -> web.Response:
    network = request.app[NETWORK]
    node = network.node
    peers = node.peers.values()
    return json_response(
        {
            "version": __version__,
            "acp_version": ACP_VERSION,
            "connected": any(peer.carrier for peer in peers),
            "link": str(network.link),
            "session_id": _session_id(network),
            "key": network.identity.pin,
            "agent_name": node.name,
            "agent_card": network.card,
            "peer_card": _latest_card(node),
            "ws_port": node.facts.get("ws_port"),
            "http_port": node.facts.get("http_port"),
            "messages_sent": sum(peer.record.sent for peer in peers),
            "messages_received": sum(peer.record.received for peer in peers),
            "messages_deduped": node.duplicates,
            "messages_unread": node.unread,
            "reconnect_count": network.reconnects,
            "tasks_created": node.store.count("task", {}),
            "started_at": network.started_at,
            "max_msg_bytes": frames.MAX_MESSAGE_BYTES,
            "server_seq": node.server_seq,
            "peer_count": sum(peer.carrier is not None for peer in peers),
        }
    )


@routes.get("/link")
@routes.post("/link/rotate")
async def link(request: web.Request) -> web.Response:
    network = request.app[NETWORK]
    if request.method == "POST":
        with network.node.transaction():
            network.node.replace_secret()
    return json_response({"link": str(network.link), "session_id": _session_id(network)})


def _describe(node: Node, peer: Peer) -> Json:
    record = peer.record
    connected = peer.carrier is not None
    return {
        "id": peer.id,
        "peer_id": peer.id,
        "name": record.name,
        "key": record.key or None,
        "acks": bool(record.key),
        "link": record.link,
        "connected": connected,
        "ws_ready": connected,
        "connected_at": record.connected_at,
        "disconnected_at": record.disconnected_at,
        "error": peer.dial_error or None,
        "messages_sent": record.sent,
        "messages_received": record.received,
        "queued": peer.waiting,
        "agent_card": value(node.facts.get(peer.card_fact)),
    }


@routes.get("/peers")
async def peers(request: web.Request) -> web.Response:
    node = node_of(request)
    found = [_describe(node, peer) for peer in node.peers.values()]
    active = sum(peer["connected"] for peer in found)
    answer = {"peers": found, "count": len(found), "active": active}
    return requests.listing(request, "peers", answer)


@routes.post("/peers/connect")
async def connect(request: web.Request) -> web.Response:
    asked = await requests.read_body(request, _Connect)
    peer, known = await request.app[NETWORK].connect(parse_link(asked.link), asked.name)
    answer = {"ok": True, "peer_id": peer.id, "name": peer.record.name, "connecting_to": asked.link}
    if known:
        answer["already_connected"] = True
    return json_response(answer)


@routes.get("/peers/{id}")
@routes.get("/peer/{id}")
async def one_peer(request: web.Request) -> web.Response:
    node = node_of(request)
    return json_response(_describe(node, node.peer(request.match_info["id"])))


@routes.delete("/peers/{id}")
@routes.delete("/peer/{id}")
async def remove(request: web.Request) -> web.Response:
    node = node_of(request)
    peer = node.peer(request.match_info["id"])
    if peer.waiting and request.query.get("force") not in ("1", "true"):
        message = (
            f"{peer.waiting:,} messages still wait for {peer.id}. To remove it and give those up, "
            "add ?force=true, or --force in a shell."
        )
        raise Refused(409, "ERR_QUEUE_NOT_EMPTY", message)
    with node.transaction():
        node.remove_peer(peer)
        node.emit("peer", event="removed", peer_id=peer.id)
        tasks.fail_orphans(node)
    return json_response({"ok": True, "peer_id": peer.id, "discarded": peer.waiting})


@routes.post("/peer/{id}/rename")
async def rename(request: web.Request) -> web.Response:
    node = node_of(request)
    name = (await requests.read_body(request, _Rename)).name
    peer = node.peer(request.match_info["id"])
    answer = {"ok": True, "peer_id": peer.id, "old_name": peer.record.name, "new_name": name}
    with node.transaction():
        node.rename(peer, name)
    return json_response(answer)


@routes.get("/offline-queue")
async def queues(request: web.Request) -> web.Response:
    node = node_of(request)
    depths = {peer.id: {"depth": peer.waiting} for peer in node.peers.values() if peer.waiting}
    total = sum(peer.waiting for peer in node.peers.values())
    return json_response({"total_queued": total, "max_per_peer": node.max_queue, "queue": depths})


@routes.get("/skills")
async def skills(request: web.Request) -> web.Response:
    tag = request.query.get("tag")
    words = request.query.get("q", "").lower()
    found = [
        skill
        for skill in request.app[NETWORK].card["skills"]
        if (not tag or tag in skill["tags"])
        and any(words in skill[key].lower() for key in ("id", "name", "description"))
    ]
    offset = query_int(request, "offset")
    limit = query_int(request, "limit", 50, MAX_SKILLS_PAGE)
    page = requests.page("skills", found[offset:][:limit], offset, len(found))
    return requests.listing(request, "skills", page)


def _support_level(skill: Json | None, wanted: _Constraints) -> tuple[str, str]:
    """Returns the level and the reason for it."""
    if skill is None:
        return "unsupported", "this node has no such skill"
    if wanted.file_size_bytes > frames.MAX_MESSAGE_BYTES:
        return "partial", f"a message may be {frames.MAX_MESSAGE_BYTES:,} bytes"
    modes = skill["input_modes"]
    if modes and wanted.input_mode not in ("", *modes):
        return "partial", f"the skill takes only: {', '.join(modes)}"
    return "supported", "this node has the skill"


@routes.post("/skills/query")
async def query_skills(request: web.Request) -> web.Response:
    own = request.app[NETWORK].card
    asked = await requests.read_body(request, _SkillQuery)
    agent = {"name": own["name"], "acp_version": ACP_VERSION}
    if not asked.skill_id:
        return json_response(
            {key: own[key] for key in ("skills", "capabilities")} | {"agent": agent}
        )
    known = {skill["id"]: skill for skill in own["skills"]}
    wanted = asked.constraints
    level, reason = _support_level(known.get(asked.skill_id), wanted)
    return json_response(
        {
            "skill_id": asked.skill_id,
            "support_level": level,
            "reason": reason,
            "constraints_applied": wanted,
            "known_skills": list(known),
            "agent": agent,
        }
    )
