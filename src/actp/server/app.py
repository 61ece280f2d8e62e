"""Starts the server's parts, and stops them in order."""

import asyncio
import gc
import logging
import os
import secrets
import sys
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from aiohttp import web

from actp.config.settings import ServerSettings, Settings
from actp.config.sharing import when_free
from actp.config.writing import write_private
from actp.errors import ActpError
from actp.net import listening
from actp.net.http import refusals
from actp.server import admin, api, auth, logs, storage
from actp.server.context import Context
from actp.server.control import open_hub
from actp.server.feature import Feature, MakeFeatures, install
from actp.server.keepers import Keepers
from actp.server.reloading import make_rules
from actp.system import processes
from actp.system.background import in_background
from actp.system.memory import reuse_large_blocks
from actp.wire.jsontext import encode

log = logging.getLogger(__name__)

REUSED_BYTES = 24 << 20  # twice this is kept free, which holds the copies of a prompt with an image


def make_app(server: Context, features: list[Feature]) -> web.Application:
    tables = [api.routes, api.session_routes]
    for feature in features:
        tables += feature.routes
    app = web.Application(middlewares=[refusals, auth.Gate(tables).check])
    install(app, server, features)
    for table in tables:
        app.add_routes(table)
    return app


def serve(settings: Settings, make_features: MakeFeatures) -> None:
    """Run until told to end. Raises ActpError if the server cannot start."""
    processes.allow_many_files()
    with storage.claim(settings.require_server().state_dir):
        how = processes.run_loop(_run(settings, make_features))
    if how == "restart":
        processes.exec_again()


async def _run(settings: Settings, make_features: MakeFeatures) -> str:
    rules = make_rules(settings.require_server())
    with open_hub(rules) as hub:
        server = Context(hub, settings.path)
        features = make_features(server)
        for feature in features:
            server.streams.services |= feature.services
            if feature.listener:
                server.control.listen(feature.listener)
        return await _serve(server, features)


async def _serve(server: Context, features: list[Feature]) -> str:
    hub = server.hub
    settings = server.settings
    hub.damage.add_done_callback(lambda _: server.end("restart"))
    processes.on_signals(
        {
            "SIGINT": lambda: server.end("stop"),
            "SIGTERM": lambda: server.end("leave"),
            "SIGHUP": server.reloader.reload,
        }
    )
    folder = os.path.join(settings.state_dir, storage.KEEPERS)
    keepers = Keepers(hub, folder, server.launcher.launch, server.launcher.run_sockets.remove)
    secret = secrets.token_hex(32)
    server.status.add("listen", lambda: settings.listen)  # the file may have another by now
    async with AsyncExitStack() as stack:
        server.url = await _listen(listening.Site(make_app(server, features), stack), settings)
        admin_site = listening.Site(admin.make_app(server, features, secret), stack)
        admin_url = await _listen_for_admin(admin_site, settings)
        stack.callback(keepers.let_go)
        keepers.recover()
        for work in (hub.keep_time(), hub.fsync_periodically(), server.reloader.watch_files()):
            stack.callback(_start_essential(server, work).cancel)
        await stack.enter_async_context(in_background(logs.rotate_periodically(settings.log_dir)))
        for feature in features:
            await stack.enter_async_context(feature.running())
        stack.enter_context(_announced(server, admin_url, secret))
        gc.freeze()  # the modules need never be scanned again
        reuse_large_blocks(REUSED_BYTES)
        how = await server.ending
        log.info("stopping" if how == "stop" else "leaving the agents running for the next server")
        if how == "restart":
            with suppress(OSError):  # so that a client's ssh starts no other server meanwhile
                Path(settings.restart_note).touch()
        if how == "stop":
            server.control.stop_agents("the server was stopped")
            await keepers.wait_until_stopped()
        return how


async def _listen(site: listening.Site, settings: ServerSettings) -> str:
    """Returns the URL for clients. Those that come by ssh use the private socket."""
    if not settings.has_port:
        return await site.listen_privately(settings.socket)
    context, pin = listening.tls_for(settings)
    url = await site.listen(*settings.address, context)
    if sys.platform != "win32":
        try:
            await site.listen_privately(settings.socket)
        except ActpError as error:
            log.warning("no client can come by ssh: %s", error)
    return url + (pin and f"#sha256={pin}")


async def _listen_for_admin(site: listening.Site, settings: ServerSettings) -> str:
    if settings.has_port:
        return await site.listen("127.0.0.1", 0)
    return await site.listen_privately(os.path.join(settings.state_dir, "admin.sock"))


def _start_essential(server: Context, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task whose failure ends the server, as a crash would."""

    def ended(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not server.ending.done():
            server.ending.set_exception(error)

    task = asyncio.create_task(work)
    task.add_done_callback(ended)
    return task


@contextmanager
def _announced(server: Context, admin_url: str, secret: str) -> Iterator[None]:
    """Let this machine's commands find the server."""
    path = Path(server.settings.state_dir, "server.json")
    facts = {"pid": os.getpid(), "url": server.url, "startedAt": server.status.started_at}
    write_private(str(path), encode(facts | {"adminUrl": admin_url, "secret": secret}))
    Path(server.settings.restart_note).unlink(missing_ok=True)
    log.info("listening on %s", server.url)
    if not server.settings.agents:
        log.warning("no agents are set up; add one under server.agents in the settings")
    if not server.rules.tokens and not server.settings.fleet:
        log.warning("there are no tokens yet; make one with `actp token create --name NAME`")
    try:
        yield
    finally:
        when_free(path.unlink, missing_ok=True)
