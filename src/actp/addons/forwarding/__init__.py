"""The server's side of `--forward` and `actp forward`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from actp.server.context import Context
from actp.server.feature import Feature


def feature(server: Context) -> Feature:
    return Feature(running=partial(_running, server))


@asynccontextmanager
async def _running(server: Context) -> AsyncIterator[None]:
    await server.run_sockets.recover(server.links.runs())
    try:
        yield
    finally:
        server.run_sockets.close()
