"""Windows does not let a file be replaced or removed while another program has it open."""

import sys
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

BUSY_SECONDS = 2.0  # a reader or a virus scanner has let go by then
RETRY_SECONDS = 0.02

P = ParamSpec("P")
T = TypeVar("T")


def when_free(action: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls `action`. On Windows, tries again for a while if it raises PermissionError."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            return action(*args, **kwargs)
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
        time.sleep(RETRY_SECONDS)
