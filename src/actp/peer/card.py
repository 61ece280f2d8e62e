"""The agent card, which lists a node's skills and capabilities."""

import msgspec

from actp import __version__
from actp.errors import ActpError
from actp.peer.frames import MAX_MESSAGE_BYTES
from actp.wire.jsontext import Json

ACP_VERSION = "1.0"
_SUPPORTED = (
    "acks",
    "streaming",
    "input_required",
    "query_skill",
    "server_seq",
    "multi_session",
    "context_id",
    "error_codes",
    "offline_queue",
    "sse_seq",
    "event_replay",
    "context_query",
)
_UNSUPPORTED = (
    "push_notifications",
    "hmac_signing",
    "lan_discovery",
    "did_identity",
    "availability",
)


class _Skill(msgspec.Struct):
    id: str
    name: str = ""
    description: str = ""
    version: str = "1"
    tags: list[str] = []
    examples: list[object] = []
    input_modes: list[str] = []
    output_modes: list[str] = []


def parse_skills(given: str) -> list[Json]:
    """Parses comma-separated ids, or a JSON array of skills. Raises ActpError."""
    try:
        if given.lstrip().startswith(("[", "{")):
            skills = msgspec.json.decode(given, type=list[_Skill])
        else:
            skills = [_Skill(id.strip()) for id in given.split(",") if id.strip()]
    except ValueError as error:
        message = f'--skills: {error}. Write it like review,test or [{{"id": "review"}}].'
        raise ActpError(message) from None
    return [msgspec.to_builtins(skill) | {"name": skill.name or skill.id} for skill in skills]


def make_card(name: str, skills: list[Json], *, needs_token: bool) -> Json:
    return {
        "name": name,
        "protocol": "acp",
        "version": __version__,
        "acp_version": ACP_VERSION,
        "description": f"{name}, an actp peer node",
        "transport_modes": ["p2p"],
        "supported_interfaces": ["core", "task", "stream", "p2p"],
        "limitations": [],
        "extensions": [],
        "auth": {"schemes": ["bearer" if needs_token else "none"]},
        "trust": {"scheme": "none", "enabled": False, "signals": []},  # messages are not signed
        "skills": skills,
        "capabilities": {
            "part_types": ["text", "file", "data"],
            "max_msg_bytes": MAX_MESSAGE_BYTES,
            "supported_transports": ["http", "ws"],
            "identity": "none",
            **dict.fromkeys(_SUPPORTED, True),
            **dict.fromkeys(_UNSUPPORTED, False),
        },
        "endpoints": {
            "send": "/message:send",
            "stream": "/stream",
            "tasks": "/tasks",
            "agent_card": "/.well-known/acp.json",
            "skills": "/skills",
            "skills_query": "/skills/query",
            "peers": "/peers",
            "peer_send": "/peer/{id}/send",
            "peers_connect": "/peers/connect",
        },
    }
