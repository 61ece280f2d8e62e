"""Single values as people write them. Each parser raises ValueError with what it expects."""

import os
import re
from collections.abc import Callable
from datetime import UTC, datetime

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3}
_SECONDS |= {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = rf"([0-9]{{1,18}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})"
LONGEST_DURATION_SECONDS = 2**63 / 1e9  # About 292 years, which is also Go's limit.
_BYTES = {"": 1, "B": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30}
FLEET_PREFIX = "fleet:"  # on a host, starts the name and the user of each of the fleet's tokens


def parse_duration(text: str) -> float:
    """Seconds, from Go's syntax (`90s`, `1h30m`) or days (`30d`)."""
    if text == "0":
        return 0.0
    if not re.fullmatch(rf"\+?(?:{_DURATION_PART})+", text):
        raise ValueError(f"{text!r} is not a duration; write one like 90s, 10m, 1h30m or 30d")
    parts = re.findall(_DURATION_PART, text)
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds > LONGEST_DURATION_SECONDS:
        raise ValueError(f"{text!r} is too long; the limit is 292 years")
    return seconds


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}) *([KMG]?B|)", text.upper())
    if not match:
        raise ValueError(f"{text!r} is not a size; write a whole number, like 512MB or 2GB")
    return int(match[1]) * _BYTES[match[2]]


def parse_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def parse_switch(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "y", "false", "no", "off", "n"):
        raise ValueError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "yes", "on", "y")


def parse_time(text: str) -> float:
    """Epoch seconds, from an ISO date or time. One with no zone is in UTC."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a time; write one like 2030-01-31T12:00:00Z") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_address(text: str) -> tuple[str, int]:
    """Host and port. An empty host, as in `:7860`, means every interface."""
    match = re.fullmatch(r"(?:\[([0-9A-Za-z:.%]+)\]|([\w.-]*)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{text!r} is not HOST:PORT; write one like 127.0.0.1:7860 or [::1]:7860")
    ipv6_host, other_host, port = match.groups()
    return ipv6_host or other_host or "0.0.0.0", int(port)


def parse_folder(text: str) -> str:
    path = os.path.expanduser(text)
    if not os.path.isabs(path):
        raise ValueError(f"{text!r} is not a full path; write one like ~/code/website")
    return os.path.normpath(path)


def parse_network(text: str) -> str:
    from ipaddress import IPv4Network

    try:
        return str(IPv4Network(text))
    except ValueError:
        raise ValueError(
            f"{text!r} is not an IPv4 address or network; write one like 10.1.2.3 or 10.1.0.0/16"
        ) from None


def parse_author(text: str) -> str:
    if not re.fullmatch(r"[^<>\x00-\x20][^<>\x00-\x1f]* <[^<>\x00-\x20]+>", text):
        raise ValueError(f"{text!r} is not an author; write one like 'Ada King <ada@example.com>'")
    return text


def parse_label(text: str) -> str:
    """A token's name or user."""
    if text.startswith(FLEET_PREFIX):
        raise ValueError(f"names that start with {FLEET_PREFIX} are kept for a fleet's tokens")
    return text


def parse_tunnel_variable(text: str) -> str:
    """Never repeats the text, which may be the secret. Cloudflare's tokens are JSON in base64."""
    if not text.isidentifier() or text.startswith("eyJ"):
        raise ValueError("give the name of a variable that holds the token, not the token")
    return text


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse


def matching(pattern: str, rule: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        # The text is not repeated, since it may be a token pasted in the wrong place.
        if not re.fullmatch(pattern, text):
            raise ValueError(rule)
        return text

    return parse
