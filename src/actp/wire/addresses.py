"""Host names and addresses."""

import ipaddress
import socket

SOCKET_SCHEME = "unix:"  # before the path of a server that has no port

_WILDCARDS = {
    "0.0.0.0": [socket.AF_INET],
    "::": [socket.AF_INET6],
    "": [socket.AF_INET, socket.AF_INET6],
}
_VIRTUAL_INTERFACES = ("docker", "br-", "veth", "virbr", "vmnet", "bridge")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def own_address(listening_on: str = "") -> str:
    """The address at which other machines most likely reach a listener.

    Prefers a real interface to a virtual one, and IPv4 to IPv6. A listener on `::` takes no IPv4.
    """
    if not (families := _WILDCARDS.get(listening_on)):
        return listening_on
    import psutil

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = []
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if name not in up or entry.family not in families:
                continue
            address = ipaddress.ip_address(entry.address)
            if not (address.is_loopback or address.is_link_local):
                is_virtual = name.startswith(_VIRTUAL_INTERFACES)
                found.append((is_virtual, address.version, str(address)))
    return min(found, key=lambda each: each[:2])[2] if found else socket.gethostname()


def join_host(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
