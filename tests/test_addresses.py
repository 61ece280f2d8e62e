"""The address that goes into a URL or a peer's link."""

from socket import AF_INET, AF_INET6
from types import SimpleNamespace

import psutil

from actp.wire.addresses import own_address


def test_it_is_of_the_family_that_is_listened_on(monkeypatch):
    interfaces = {
        "lo": ["127.0.0.1", "::1"],
        "docker0": ["172.17.0.1"],
        "eth0": ["fe80::1%eth0", "2001:db8::7", "192.0.2.7"],
    }

    def addresses():
        return {
            name: [
                SimpleNamespace(family=AF_INET6 if ":" in a else AF_INET, address=a) for a in own
            ]
            for name, own in interfaces.items()
        }

    up = dict.fromkeys(interfaces, SimpleNamespace(isup=True))
    monkeypatch.setattr(psutil, "net_if_addrs", addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: up)
    found = [own_address(host) for host in ("", "0.0.0.0", "::", "localhost")]
    assert found == ["192.0.2.7", "192.0.2.7", "2001:db8::7", "localhost"]
    interfaces["eth0"].pop()
    assert own_address() == "2001:db8::7"
