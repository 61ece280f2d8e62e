"""The addresses that a sandbox cannot reach. It has no IPv6 beyond its own loopback.

Light, since a sandbox's launcher imports it.
"""

import _socket
import ctypes
import errno
import os
import struct
import sys

NAME_SERVER = "10.0.2.3"  # slirp4netns answers there
LOCAL_NETWORKS = (
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"),  # private
    "100.64.0.0/10",  # shared: carriers' NAT, Tailscale
    "169.254.0.0/16",  # link-local, with most clouds' metadata services
    *("168.63.129.16/32", "192.0.0.0/24"),  # Azure's and Oracle's
    *("0.0.0.0/8", "224.0.0.0/3"),  # this host; multicast, reserved and broadcast
)
ADDRESS_BITS = 32
SIOCADDRT = 0x890B
RTF_UP_AND_REJECT = 0x0201
AF_NETLINK = 16
RTMGRP_IPV4_IFADDR = 0x10
NLMSG_ERROR = 2
NLMSG_DONE = 3
RTM_NEWADDR = 20
RTM_GETADDR = 22
NLM_F_REQUEST_AND_DUMP = 0x301
IFA_ADDRESS = 1
IFA_LOCAL = 2  # differs from the above on a point-to-point link
READ_BYTES = 1 << 16

_ROUTE = struct.Struct("L H2x4s8x 16x H2x4s8x H 64x")  # a `struct rtentry`: address, mask, flags
_MESSAGE = struct.Struct("IHH8x BB6x")  # length, type, flags; an address's family and prefix
_LENGTH_AND_TYPE = struct.Struct("IH")
_ATTRIBUTE = struct.Struct("HH")  # length and type

Network = tuple[int, int]  # its first address, and the length of its prefix


class RejectRoutes:
    """Make it in the machine's network, and call `update` in the sandbox's. Raises OSError.

    It is readable when the machine's addresses have changed.
    """

    def __init__(self, allowed: list[str]) -> None:
        self._allowed = [_parse(each) for each in (NAME_SERVER, *allowed)]
        self._rejected: set[Network] = set()
        self._changes = _socket.socket(AF_NETLINK, _socket.SOCK_RAW)
        self._changes.bind((0, RTMGRP_IPV4_IFADDR))
        self._changes.setblocking(False)
        self._queries = _socket.socket(AF_NETLINK, _socket.SOCK_RAW)

    def fileno(self) -> int:
        return self._changes.fileno()

    def update(self) -> None:
        """Rejects the local networks, and those that the machine is on now."""
        try:
            while True:
                self._changes.recv(READ_BYTES)
        except OSError:  # none is left, or some were lost; the whole list is read anyway
            pass
        control = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
        for network in [*map(_parse, LOCAL_NETWORKS), *self._own_networks()]:
            if not any(_holds(each, network) for each in [_parse("127.0.0.0/8"), *self._rejected]):
                for part in _without(network, self._allowed):
                    _reject(control.fileno(), part)
                self._rejected.add(network)
        control.close()

    def _own_networks(self) -> list[Network]:
        request = (_MESSAGE.size, RTM_GETADDR, NLM_F_REQUEST_AND_DUMP, _socket.AF_INET, 0)
        self._queries.send(_MESSAGE.pack(*request))
        found: list[Network] = []
        while True:
            data = self._queries.recv(READ_BYTES)
            while data:
                length, kind = _LENGTH_AND_TYPE.unpack_from(data)
                if kind == NLMSG_DONE:
                    return found
                if kind == NLMSG_ERROR:
                    raise OSError("cannot list this machine's addresses")
                if kind == RTM_NEWADDR:
                    found += _networks_in(data[:length])
                data = data[_aligned(length) :]


def _networks_in(message: bytes) -> list[Network]:
    prefix = _MESSAGE.unpack_from(message)[-1]
    attributes = message[_MESSAGE.size :]
    found = []
    while attributes:
        length, kind = _ATTRIBUTE.unpack_from(attributes)
        if kind in (IFA_ADDRESS, IFA_LOCAL):
            address = int.from_bytes(attributes[_ATTRIBUTE.size : length])
            found.append((address & _mask(prefix), prefix))
        attributes = attributes[_aligned(length) :]
    return found


def _aligned(length: int) -> int:
    return (length + 3) & ~3


def _parse(text: str) -> Network:
    address, _, prefix = text.partition("/")
    return int.from_bytes(_socket.inet_aton(address)), int(prefix or ADDRESS_BITS)


def _mask(prefix: int) -> int:
    return (1 << ADDRESS_BITS) - (1 << (ADDRESS_BITS - prefix))


def _holds(outer: Network, inner: Network) -> bool:
    return outer[1] <= inner[1] and inner[0] & _mask(outer[1]) == outer[0]


def _without(network: Network, exceptions: list[Network]) -> list[Network]:
    if any(_holds(each, network) for each in exceptions):
        return []
    if not any(_holds(network, each) for each in exceptions):
        return [network]
    address, prefix = network
    halves = (address, address | 1 << (ADDRESS_BITS - prefix - 1))
    return [part for half in halves for part in _without((half, prefix + 1), exceptions)]


def _reject(control: int, network: Network) -> None:
    if sys.platform != "linux":
        raise OSError("only Linux has a sandbox")
    address = network[0].to_bytes(4)
    mask = _mask(network[1]).to_bytes(4)
    route = _ROUTE.pack(0, _socket.AF_INET, address, _socket.AF_INET, mask, RTF_UP_AND_REJECT)
    failed = ctypes.CDLL(None, use_errno=True).ioctl(control, SIOCADDRT, route)
    if failed and ctypes.get_errno() != errno.EEXIST:
        raise OSError(f"cannot close the local network: {os.strerror(ctypes.get_errno())}")
