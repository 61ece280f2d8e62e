"""The flags that say how to reach a fleet's NATS."""

import functools
from collections.abc import Callable
from typing import Any

import click

from actp.config.schema import Nats

# Each setting: its flag, what that takes, and its help. A flag is a variable too, as NATS_USER.
_FLAGS = {
    "user": ("--nats-user", "NAME", "The NATS user."),
    "password_file": ("--nats-password-file", "PATH", "That user's password, or a NATS token."),
    "credentials_file": ("--nats-creds", "PATH", "A NATS .creds file."),
    "tls_ca": ("--nats-ca", "PATH", "The authority of NATS's certificate."),
    "tls_cert": ("--nats-cert", "PATH", "A client certificate for NATS."),
    "tls_key": ("--nats-key", "PATH", "That certificate's key."),
}


def fleet_options(*, required: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Passes `fleet`: a Nats, or None without --fleet."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        def run(fleet: str | None, insecure: bool, **others: Any) -> None:
            given = {key: others.pop(f"nats_{key}") for key in _FLAGS}
            nats = None if fleet is None else Nats(url=fleet, insecure=insecure, **given)
            function(fleet=nats, **others)

        options = [
            click.option(
                "--fleet",
                metavar="URL",
                required=required,
                help="The fleet's NATS, as tls://HOST:4222 or wss://HOST:443. Commas join several.",
            ),
            *map(_nats_option, _FLAGS),
            click.option("--insecure", is_flag=True, help="Allow NATS without TLS off loopback."),
        ]
        decorated: Callable[..., None] = run
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def _nats_option(key: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    flag, metavar, help_text = _FLAGS[key]
    variable = flag.removeprefix("--").upper().replace("-", "_")
    help_text += f" Default: ${variable}."
    return click.option(
        flag, f"nats_{key}", metavar=metavar, default="", envvar=variable, help=help_text
    )
