"""Which proxy a connection goes through, if any. The environment decides, else the system."""

import ipaddress
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import unquote_to_bytes, urlsplit

from actp.errors import ActpError
from actp.net.endpoint import Endpoint, ascii_host
from actp.system.proxy_settings import SystemProxies, read_system_proxies

DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080, "socks": 1080}
SYSTEM = "the system's proxy settings"
_IPV4_PARTS = 4


class Proxy:
    """`source` names the variable or setting that `url` came from. Raises ActpError."""

    def __init__(self, url: str, source: str) -> None:
        self.source = source
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self.scheme = parts.scheme
            default_port = DEFAULT_PORTS[self.scheme]
            self.endpoint = Endpoint(
                parts.hostname or "", parts.port or default_port, tls=self.scheme == "https"
            )
        except (ValueError, KeyError):
            # The URL is not shown, since it may hold a password.
            raise ActpError(
                f"the proxy in {source} must be like SCHEME://HOST:PORT, where the scheme is "
                "http, https, socks5 or socks5h. Fix it, or list the server in NO_PROXY."
            ) from None
        self.user = unquote_to_bytes(os.fsencode(parts.username or ""))
        self.password = unquote_to_bytes(os.fsencode(parts.password or ""))


def choose_proxy(
    destination: Endpoint,
    environment: Mapping[str, str] = os.environ,
    read_system: Callable[[], SystemProxies | None] = read_system_proxies,
) -> Proxy | None:
    """None means a direct connection. Raises ActpError for a malformed proxy."""
    if destination.is_local:
        return None
    no_proxy = _variable(environment, "no_proxy")
    if no_proxy and is_exempt(destination, environment[no_proxy].replace(",", " ").split()):
        return None
    scheme = "https" if destination.tls else "http"
    if name := _variable(environment, f"{scheme}_proxy") or _variable(environment, "all_proxy"):
        return Proxy(environment[name].strip(), name)
    if _variable(environment, "http_proxy") or _variable(environment, "https_proxy"):
        return None  # the environment has spoken, and named no proxy for this scheme
    system = read_system()
    if system is None or is_exempt(destination, system.exempt):
        return None
    url = system.urls.get(scheme) or system.urls.get("socks")
    return Proxy(url, SYSTEM) if url else None


def _variable(environment: Mapping[str, str], name: str) -> str | None:
    """The spelling of `name` that is set and not empty. Lower case comes first."""
    spellings = [name, name.upper()]
    if name == "http_proxy" and "REQUEST_METHOD" in environment:
        spellings.pop()  # in a CGI program, a request's Proxy header sets HTTP_PROXY
    return next((each for each in spellings if environment.get(each, "").strip()), None)


def is_exempt(destination: Endpoint, entries: Iterable[str]) -> bool:
    """Whether some entry of a list like NO_PROXY covers `destination`. No name is looked up."""
    return any(_covers(entry.strip().lower(), destination) for entry in entries)


def _covers(entry: str, destination: Endpoint) -> bool:
    pattern, port = _split_port(entry)
    if not pattern or port not in ("", str(destination.port)):
        return False
    host = destination.server_name
    if pattern == "<local>":
        return "." not in host and ":" not in host
    if "*" in pattern:
        return fnmatchcase(host, pattern)
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return _in_range(address, pattern)
    try:
        domain = ascii_host(pattern.strip("."))
    except ValueError:
        return False
    return host == domain or host.endswith(f".{domain}")


def _split_port(entry: str) -> tuple[str, str]:
    if entry.startswith("["):
        address, _, rest = entry[1:].partition("]")
        prefix_length, _, port = rest.partition(":")
        return address + prefix_length, port
    if entry.count(":") == 1:
        pattern, _, port = entry.partition(":")
        return pattern, port
    return entry, ""


def _in_range(address: ipaddress.IPv4Address | ipaddress.IPv6Address, pattern: str) -> bool:
    start, slash, prefix_length = pattern.partition("/")
    if slash and ":" not in start:  # macOS writes 169.254/16
        start += ".0" * (_IPV4_PARTS - 1 - start.count("."))
    try:
        return address in ipaddress.ip_network(start + slash + prefix_length, strict=False)
    except ValueError:
        return False
