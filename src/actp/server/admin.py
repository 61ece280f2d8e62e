"""The API behind `actp status`, `links`, `stop` and `restart`.

It has its own loopback port or socket, which no tunnel or proxy carries. Its secret is in a file
that only the server's user can read.
"""

import hmac

from aiohttp import web

from actp.errors import Refused
from actp.net.http import Handler, bearer, json_response, refusals
from actp.server import api
from actp.server.context import Context, context
from actp.server.feature import Feature, install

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
