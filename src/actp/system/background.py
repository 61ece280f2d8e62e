"""Work beside the caller on an event loop: in a task, or in a thread."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from actp.system.threads import in_thread

T = TypeVar("T")

CANCEL_AGAIN_SECONDS = 1.0


@asynccontextmanager
async def in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs `work` for as long as the `with` lasts."""
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        # In Python 3.11 `wait_for` can swallow a cancellation, and the NATS client uses it.
        while task.cancel():
            await asyncio.wait([task], timeout=CANCEL_AGAIN_SECONDS)


def off_loop(work: Callable[[], T]) -> asyncio.Future[T]:
    """Runs `work` in a thread of its own.

    Unlike with `asyncio.to_thread`, slow work delays neither other work nor the process's exit.
    """
    return asyncio.wrap_future(in_thread(work))
