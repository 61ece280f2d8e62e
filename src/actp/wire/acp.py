"""The names of ACP that both the bridge and the server know, and what each enforces without
trusting the other to."""

from actp.wire import rpc
from actp.wire.jsontext import Members, dig, members, objects, text, value

# Requests that name folders on the agent's machine. All but the last two open a session.
OPENING_METHODS = ("session/new", "session/load", "session/resume")
SETUP_METHODS = frozenset(
    f"session/{name}" for name in ("new", "load", "resume", "fork", "list", "options")
)
CANCEL_REQUEST = "$/cancel_request"
PERMISSION = "session/request_permission"
ELICITATION = "elicitation/create"

# Ours: the notification that a turn began or ended, and the key in `_meta` that asks for those.
TURN_MARK = "_actp/turn"
FORM_MARK = "_actp/form"  # to the same clients: what a form was answered with
WANTS_MARKS = "actp/turns"
SET_TITLE = "_actp/set_title"  # a request that the server answers itself, for any agent
MAX_TITLE_CHARACTERS = 200
LABEL_SIGN = "#actp:"  # in a request's id; the rest is the label of the turn that it starts
# In the `_meta` of a client's capabilities: it refuses for its user, so its turns must ask first.
# The server confirms that with the same key in the `_meta` of its answer.
REFUSES = "actp/refuses"
NOTICE_PREFIX = "[actp] "  # of a notice that is sent as a thought

# How `clientInfo.name` begins, in lower case, for clients that a person reads.
_EDITORS = ("zed", "jetbrains", "codecompanion", "toad", "agent-shell")

# Where a client's capabilities offer its machine: the parent member, if any, and the name.
_POWERS = ("", "fs"), ("", "terminal"), ("auth", "terminal"), ("_meta", "terminal-auth")


def acts_on_client(method: str) -> bool:
    """Whether an agent's call would read, write or run something on the client's machine."""
    return method.startswith(("fs/", "terminal/"))


def is_editor(initialize: object) -> bool:
    """Whether these parameters of `initialize` come from an editor, and so from no script."""
    return text(initialize, "clientInfo", "name").lower().startswith(_EDITORS)


def shows_notices(initialize: object) -> bool:
    return dig(initialize, "clientCapabilities", "session", "notices") is not None


def refuse_on_client(method: str) -> rpc.RpcError:
    return rpc.RpcError(
        rpc.METHOD_NOT_FOUND, f"{method} is not available: the client is on another machine"
    )


def remove_client_powers(params: Members) -> list[str]:
    """Take files, terminals and terminal logins out of `initialize`. Names what was on offer."""
    offered = []
    for key in ("clientCapabilities", "capabilities"):  # ACP v1 and v2
        if (found := members(params.get(key))) is None:
            continue
        params[key] = found
        for parent, name in _POWERS:
            holder = members(found.get(parent)) if parent else found
            if holder is None or name not in holder:
                continue
            power = value(holder.pop(name))
            if power == {} or (any(power.values()) if isinstance(power, dict) else power):
                offered.append(f"{parent}.{name}" if parent else name)
            if parent:
                found[parent] = holder
    return offered


def remove_terminal_logins(result: Members) -> bool:
    """Take out of the answer to `initialize` each login that has the client run a command."""
    methods = objects(result.get("authMethods"))
    kept = [method for method in methods if method.get("type") != "terminal"]
    capabilities = value(result.get("agentCapabilities"))
    marked = [
        holder
        for holder in (*kept, capabilities)
        if isinstance(meta := dig(holder, "_meta"), dict) and "terminal-auth" in meta
    ]
    for holder in marked:
        del holder["_meta"]["terminal-auth"]
        if not holder["_meta"]:
            del holder["_meta"]
    # A list that is too deep to read could hide anything.
    unreadable = "authMethods" in result and value(result["authMethods"]) is None
    if not marked and len(kept) == len(methods) and not unreadable:
        return False
    for key, cleaned in (("authMethods", kept), ("agentCapabilities", capabilities)):
        if key in result:
            result[key] = cleaned
    return True


def unanswered(id: bytes, method: str) -> bytes:
    """The reply to an agent's request that no person will answer."""
    if method == PERMISSION:
        return rpc.result(id, {"outcome": {"outcome": "cancelled"}})
    if method in (ELICITATION, "session/elicitation"):
        return rpc.result(id, {"action": "cancel"})
    return rpc.error(id, rpc.RpcError(rpc.METHOD_NOT_FOUND, f"no client can answer {method}"))


def update(session: str, kind: str, **fields: object) -> bytes:
    body = {"sessionUpdate": kind, **fields}
    return rpc.notification("session/update", {"sessionId": session, "update": body})


def notice(session: str, title: str, *, understood: bool, severity: str = "warning") -> bytes:
    """Words of ours for the user. As a thought, they stay out of the agent's answer."""
    if understood:
        return update(session, "notice", severity=severity, title=title)
    content = {"type": "text", "text": f"{NOTICE_PREFIX}{title}\n"}
    return update(session, "agent_thought_chunk", content=content)


def stand_in(line: bytes, limit: int) -> bytes:
    """What a client gets in place of a response or notification that is too long for its link."""
    message = rpc.parse(line) or rpc.salvage(line)
    problem = rpc.why_unfit(line, limit)
    if message.id is not None and not message.method:
        return rpc.error(message.id, problem)
    session = dig(message.params, "sessionId")
    if isinstance(session, str):
        return notice(session, str(problem), understood=False)
    return rpc.notification("_actp/dropped", problem.body())
