"""A Cloudflare tunnel to the server, for a machine with no public address.

supervisor   keeps cloudflared running, under a keeper, so that its URL outlives a restart
cloudflared  its command line, and what its log says
reach        whether the public URL answers
download     installs the pinned release
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from actp.server.context import Context
from actp.server.tunnel.supervisor import Supervisor


@asynccontextmanager
async def running(server: Context) -> AsyncIterator[None]:
    supervisor = Supervisor(server)
    server.status_parts["tunnel"] = supervisor.describe
    task = asyncio.create_task(supervisor.follow_settings())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
    if server.ending.result() == "stop":
        await supervisor.end_keepers()
