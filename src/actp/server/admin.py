"""The API behind `actp status`, `links`, `stop` and `restart`, and the dashboard.

It has its own loopback port or socket, which no tunnel or proxy carries. Its secret is in a file
that only the server's user can read.
"""

import hmac
import os
from functools import partial

import msgspec
from aiohttp import web

from actp.config import copies as layout
from actp.errors import ActpError, Refused
from actp.net.http import Handler, bearer, json_response, refusals
from actp.server import api
from actp.server.context import Context, context
from actp.server.feature import Feature, install
from actp.system.background import off_loop

routes = web.RouteTableDef()


def make_app(server: Context, features: list[Feature], secret: str) -> web.Application:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not hmac.compare_digest(bearer(request).encode(errors="replace"), secret.encode()):
            raise Refused(401, "unauthorized", "missing or invalid secret")
        return await handler(request)

    app = web.Application(middlewares=[refusals, check])
    install(app, server, features)
    app.add_routes([*routes, *api.session_routes])
    for feature in features:
        app.add_routes(feature.admin_routes)
    return app


@routes.get("/status")
async def status(request: web.Request) -> web.Response:
    server = context(request)
    return json_response(server.status.describe(server.url))


@routes.post("/{how:stop|restart}")
async def end_server(request: web.Request) -> web.Response:
    context(request).end(request.match_info["how"])
    return json_response({"ok": True})


@routes.post("/links/{id}/end")
async def end_link(request: web.Request) -> web.Response:
    context(request).links.end(request.match_info["id"])
    return json_response({"ok": True})


@routes.get("/copies")
async def list_copies(request: web.Request) -> web.Response:
    """It measures none, so it is quick."""
    server = context(request)
    copies = server.copies
    users = {
        os.path.basename(layout.area("", token.user, sandboxed=sandboxed)): token.user
        for token in server.rules.tokens.values()
        for sandboxed in (False, True)
    }

    def row(folder: str) -> dict[str, object]:
        area = os.path.basename(os.path.dirname(folder))
        about = copies.about(folder)
        return {
            "path": folder,
            "area": area,
            "name": os.path.basename(folder),
            "user": users.get(area),
            "origin": about.origin if about else "",
            "usedAt": copies.used_at(folder),
        }

    try:
        rows = await off_loop(lambda: [row(folder) for folder in copies.every_folder()])
    except OSError as error:
        raise Refused(500, "unreadable_copies", f"cannot list the copies: {error}") from None
    return json_response({"copies": rows})


def _copy_folder(request: web.Request) -> str:
    """Raises Refused."""
    server = context(request)
    path = os.path.join(server.rules.copies, request.match_info["area"], request.match_info["name"])
    if server.copies.holding(path) != path or not os.path.isdir(layout.store_of(path)):
        raise Refused(404, "unknown_copy", "there is no such copy")
    return path


@routes.get("/copies/{area}/{name}")
async def measure_copy(request: web.Request) -> web.Response:
    folder = _copy_folder(request)
    try:
        copy = await off_loop(partial(context(request).copies.describe, folder))
    except (ActpError, OSError) as error:
        raise Refused(500, "unreadable_copies", f"cannot read this copy: {error}") from None
    return json_response(msgspec.to_builtins(copy))


@routes.delete("/copies/{area}/{name}")
async def remove_copy(request: web.Request) -> web.Response:
    server = context(request)
    path = _copy_folder(request)
    try:
        await server.copies.remove(path, force="force" in request.query)
    except ActpError as error:
        raise Refused(409, "copy_kept", str(error)) from None
    return json_response({"ok": True})
