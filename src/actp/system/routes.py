"""The addresses that a sandbox cannot reach. It has no IPv6 beyond its own loopback."""

import socket
from collections.abc import Iterable, Iterator
from functools import lru_cache
from ipaddress import IPv4Network, collapse_addresses

NAME_SERVER = "10.0.2.3"  # slirp4netns answers there
LOCAL_NETWORKS = (
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"),  # private
    "100.64.0.0/10",  # shared: carriers' NAT, Tailscale
    "169.254.0.0/16",  # link-local, with most clouds' metadata services
    *("168.63.129.16/32", "192.0.0.0/24"),  # Azure's and Oracle's
    *("0.0.0.0/8", "224.0.0.0/3"),  # this host; multicast, reserved and broadcast
)


def rejected(allowed: Iterable[str]) -> list[IPv4Network]:
    """The local networks and those that this machine is on now, less the `allowed` ones."""
    return _subtract((*LOCAL_NETWORKS, *_own_networks()), tuple(allowed))


@lru_cache
def _subtract(local: tuple[str, ...], allowed: tuple[str, ...]) -> list[IPv4Network]:
    networks = list(collapse_addresses(IPv4Network(each, strict=False) for each in local))
    for exception in map(IPv4Network, [NAME_SERVER, *allowed]):
        networks = [part for network in networks for part in _without(network, exception)]
    return networks


def _own_networks() -> Iterator[str]:
    import psutil

    for addresses in psutil.net_if_addrs().values():
        for each in addresses:
            if each.family == socket.AF_INET:
                yield f"{each.address}/{each.netmask or 32}"


def _without(network: IPv4Network, exception: IPv4Network) -> Iterable[IPv4Network]:
    if network.subnet_of(exception):
        return []
    return network.address_exclude(exception) if exception.subnet_of(network) else [network]
