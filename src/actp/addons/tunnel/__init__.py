"""A Cloudflare tunnel to the server, for a machine with no public address.

supervisor   keeps cloudflared running, under a keeper, so that its URL outlives a restart
cloudflared  its command line, and what its log says
reach        whether the public URL answers
download     installs the pinned release
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from actp.addons.tunnel.supervisor import Supervisor
from actp.server.context import Context
from actp.server.feature import Feature
from actp.system.background import in_background


def feature(server: Context) -> Feature:
    return Feature(running=partial(_running, server))


@asynccontextmanager
async def _running(server: Context) -> AsyncIterator[None]:
    supervisor = Supervisor(server)
    server.status.add("tunnel", supervisor.describe)
    async with in_background(supervisor.follow_settings()):
        yield
    if server.ending.result() == "stop":
        await supervisor.end_keepers()
