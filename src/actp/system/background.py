"""A task that lasts as long as a `with`."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

CANCEL_AGAIN_SECONDS = 1.0


@asynccontextmanager
async def in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        # In Python 3.11 `wait_for` can swallow a cancellation, and the NATS client uses it.
        while task.cancel():
            await asyncio.wait([task], timeout=CANCEL_AGAIN_SECONDS)
