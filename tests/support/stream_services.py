"""`actp` with services for side streams that only tests use. SERVE_STREAMS is its command line."""

import asyncio
import sys

from actp import features
from actp.errors import ActpError
from actp.server.feature import Feature

SERVE_STREAMS = [sys.executable, __file__]


async def echo(stream):
    while data := await stream.read():
        await stream.write(data)


async def who(stream):
    record = stream.link.record
    await stream.write(f"{stream.token.name} {record and record.agent} {stream.params}".encode())


async def fail(stream):
    raise ActpError(stream.params["message"])


async def call_back(stream):
    """Opens the client's service that `params` names, and passes on what that writes."""
    with stream.link.open(stream.params["service"], {"from": "server"}) as back:
        while data := await back.read():
            await stream.write(data)


async def flood(stream):
    while True:
        await stream.write(bytes(64 << 10))
        await asyncio.sleep(0)


async def ignore(stream):
    await stream.wait_reset()


if __name__ == "__main__":
    from actp.cli import main

    services = {each.__name__: each for each in (echo, who, fail, call_back, flood, ignore)}
    make_features = features.make_features
    features.make_features = lambda server: [*make_features(server), Feature(services=services)]
    sys.path.pop(0)
    main()
