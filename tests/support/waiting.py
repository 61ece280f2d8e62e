"""Waiting for something to happen, rather than for a time."""

import time

import psutil

PATIENCE_SECONDS = 30  # only a failing test waits this long
POLL_SECONDS = 0.02


def wait_until(condition, what=None, timeout=PATIENCE_SECONDS):
    """Return the first true value of `condition()`."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or 'a condition'}")
        time.sleep(POLL_SECONDS)
    return value


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
