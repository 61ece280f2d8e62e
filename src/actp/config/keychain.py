"""Remotes' tokens in the operating system's keychain, which may be absent, locked or stuck."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import keyring

from actp.config.screen import has_screen
from actp.errors import ActpError

SERVICE = "actp"
TIMEOUT_SECONDS = 3
DIALOG_SECONDS = 120  # on a desktop, it may be asking a person for their password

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
    patience = DIALOG_SECONDS if has_screen() else TIMEOUT_SECONDS
    try:
        if not wait([outcome], TIMEOUT_SECONDS).done and has_screen():
            print("actp: waiting for the OS keychain; look for its dialog", file=sys.stderr)
        return outcome.result(patience - TIMEOUT_SECONDS)
    except Exception as error:
        reason = type(error).__name__ if outcome.done() else f"no answer in {patience} s"
        raise ActpError(
            f"cannot use the OS keychain ({reason}). Unlock it, or give the token with "
            "--token-file or --token-env."
        ) from None
