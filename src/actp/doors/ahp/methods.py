"""The methods of an initialized client. Each raises RpcError or Refused to fail."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from itertools import count

from actp.doors.ahp import actions, credentials, folders, protocol
from actp.doors.ahp.chat import OWN_PREFIX
from actp.doors.ahp.client import Client
from actp.doors.ahp.protocol import field, invalid
from actp.server.sessions import PAGE_SESSIONS, Cursor, Query
from actp.wire import rpc
from actp.wire.jsontext import Json
from actp.wire.rpc import RpcError

DISPOSE_SECONDS = 10.0  # for an agent to end a turn that is cancelled


class _Taken(RpcError):
    def __init__(self, uri: str) -> None:
        super().__init__(protocol.SESSION_EXISTS, f"{uri} is taken; choose another")


def workspaces(client: Client) -> list[str]:
    """The token's folders, its default first, and last any own copies that stand in for them."""
    granted = client.token.granted(client.server.settings)
    granted.sort(key=lambda space: space.name != client.token.default_workspace)
    own_copies = client.server.rules.workspaces_of(client.token) if client.token.own_copy else {}
    return [*(space.path for space in granted), *own_copies.values()]


async def subscribe(client: Client, params: Json) -> Json:
    channel = field(params, "channel", str)
    if channel == protocol.ROOT:
        return {"snapshot": client.subscribe(channel, None)}
    async with client.using(channel) as view:
        # Many of these may have waited for the view together, and each snapshot may be long.
        while not client.out.socket.drained.is_set():
            await client.out.socket.drained.wait()
        return {"snapshot": client.subscribe(channel, view)}


async def unsubscribe(client: Client, params: Json) -> None:
    client.channels.discard(field(params, "channel", str))
    client.wake()


async def list_sessions(client: Client, params: Json) -> Json:
    limit = field(params, "limit", int, PAGE_SESSIONS)
    if limit < 1:
        raise invalid("`limit` must be at least 1")
    cursor = field(params, "cursor", str, "")
    try:
        query = Query(after=Cursor.parse(cursor) if cursor else None)
    except ValueError:
        raise invalid("`cursor` must be an earlier answer's `nextCursor`") from None
    page = client.sessions.page(client.token, query, min(limit, PAGE_SESSIONS))
    result: Json = {"items": [client.summary(session) for session in page.sessions]}
    if page.next:
        result["nextCursor"] = str(page.next)
    return result


async def resolve_session_config(client: Client, params: Json) -> Json:
    return {"schema": {"type": "object", "properties": {}}, "values": {}}


def _provider(client: Client, params: Json) -> str:
    usable = [agent.id for agent in client.agents()]
    provider = field(params, "provider", str, usable[0] if usable else "")
    if provider not in usable:
        message = f"no agent named {provider}; this token has: {', '.join(usable) or 'none'}"
        raise RpcError(protocol.NO_PROVIDER, message)
    return provider


async def create_session(client: Client, params: Json) -> None:
    """Answers once the agent has the session, so a failure is this request's error."""
    uri = field(params, "channel", str)
    agent = _provider(client, params)
    id = protocol.chosen_id("the ID in a session's URI, scheme:/ID,", protocol.session_id(uri))
    if client.find(uri) or id in client.creating or id.startswith(OWN_PREFIX):
        raise _Taken(uri)
    given = field(params, "workingDirectories", list[str], [])
    paths = [folders.path_of(each) for each in given] or workspaces(client)[:1]
    if not paths:
        raise RpcError(protocol.DENIED, "this token has no workspace; add one on the host")
    setup: Json = {"cwd": paths[0], "mcpServers": []}
    if len(paths) > 1:
        setup["additionalDirectories"] = paths[1:]
    client.creating[id] = asyncio.Event()
    try:
        with _reporting(client, field(params, "progressToken", str, "")):
            await _create(client, agent, uri, setup)
    except RpcError as problem:
        raise _in_ahp_terms(client.links.credentials.explain(agent, problem)) from None
    finally:
        client.creating.pop(id).set()
    client.relist()


async def _create(client: Client, agent: str, uri: str, setup: Json) -> None:
    id = protocol.session_id(uri)
    links = client.links
    await links.credentials.require(agent)
    link = await links.get(agent)
    # Another client may have asked first; or this one, before its socket was lost.
    await client.until(lambda: not client.sessions.is_creating(client.token.user, id))
    if client.find(uri):
        raise _Taken(uri)
    client.schemes[id] = uri.partition(":")[0]
    try:
        await link.call("session/new", setup, id)
    except RpcError:
        del client.schemes[id]
        raise
    client.server.links.want_spare(link.link)


@contextmanager
def _reporting(client: Client, token: str) -> Iterator[None]:
    """Pass on what a start is waiting for, such as an install."""
    steps = count()

    def tell(words: str) -> None:
        if token:
            params = {"progressToken": token, "progress": next(steps), "message": words}
            client.notify_root("root/progress", **params)

    client.links.waiting.append(tell)
    try:
        yield
    finally:
        client.links.waiting.remove(tell)


def _in_ahp_terms(problem: RpcError) -> RpcError:
    """ACP's own error codes mean other things in AHP."""
    if problem.code in (rpc.INVALID_PARAMS, protocol.AUTH_REQUIRED) or isinstance(problem, _Taken):
        return problem
    return RpcError(rpc.INTERNAL_ERROR, str(problem))


async def dispose_session(client: Client, params: Json) -> None:
    uri = field(params, "channel", str)
    session = client.require(uri)
    client.sessions.cancel(session)
    try:
        async with asyncio.timeout(DISPOSE_SECONDS):
            await client.until(lambda: not client.sessions.is_busy(session))
    except TimeoutError:
        message = "the agent has not ended its cancelled turn yet; try again"
        raise RpcError(protocol.TURN_RUNNING, message) from None
    client.remove(client.require(uri))


async def authenticate(client: Client, params: Json) -> Json:
    resource = field(params, "resource", str)
    secret = field(params, "token", str)
    name = resource.removeprefix(credentials.SCHEME)
    agents = [a.id for a in client.agents() if name in client.links.credentials.names(a.id)]
    if not agents or name == resource:
        raise invalid(f"{resource} is not among the protected resources of this token's agents")
    if client.links.credentials.supply(name, secret, field(params, "expiresIn", float, 0.0)):
        for agent in agents:
            client.links.renew(agent)
    return {}


async def resource_list(client: Client, params: Json) -> Json:
    return await asyncio.to_thread(folders.listing, field(params, "uri", str), workspaces(client))


async def resource_resolve(client: Client, params: Json) -> Json:
    return await asyncio.to_thread(folders.resolved, field(params, "uri", str), workspaces(client))


USE_A_THREAD = ("resourceList", "resourceResolve")
METHODS: dict[str, Callable[[Client, Json], Awaitable[object]]] = {
    "subscribe": subscribe,
    "unsubscribe": unsubscribe,
    "dispatchAction": actions.dispatch,
    "listSessions": list_sessions,
    "resolveSessionConfig": resolve_session_config,
    "createSession": create_session,
    "disposeSession": dispose_session,
    "authenticate": authenticate,
    "resourceList": resource_list,
    "resourceResolve": resource_resolve,
}
