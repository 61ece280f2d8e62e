"""Remotes' tokens in the operating system's keychain, which may be absent, locked or stuck."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import keyring

from actp.errors import ActpError

SERVICE = "actp"
TIMEOUT_SECONDS = 3

T = TypeVar("T")


def fetch(remote: str) -> str:
    """The token, or "" if there is none. Raises ActpError if the keychain cannot be used."""
    return _call(lambda: keyring.get_password(SERVICE, f"remote:{remote}")) or ""


def store(remote: str, token: str) -> bool:
    """Whether the keychain now holds the token."""
    try:
        _call(lambda: keyring.set_password(SERVICE, f"remote:{remote}", token))
        # A disabled keychain accepts everything and keeps nothing.
        return fetch(remote) == token
    except ActpError:
        return False


def delete(remote: str) -> None:
    if fetch(remote):
        _call(lambda: keyring.delete_password(SERVICE, f"remote:{remote}"))


def _call(action: Callable[[], T]) -> T:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:  # Each backend has exceptions of its own.
            outcome.set_exception(error)

    # A daemon thread, so that a keychain which never answers cannot keep the process alive.
    threading.Thread(target=run, daemon=True).start()
    try:
        return outcome.result(TIMEOUT_SECONDS)
    except Exception as error:
        reason = type(error).__name__ if outcome.done() else f"no answer in {TIMEOUT_SECONDS} s"
        raise ActpError(
            f"cannot use the OS keychain ({reason}). Unlock it, or give the token with "
            "--token-file or --token-env."
        ) from None
