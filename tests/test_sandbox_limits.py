"""A sandbox's network and resources, tried against mocks in a world of each test's own."""

import os
import resource  # noqa: F401 - an ordinary user may be unable to import it later
import shlex
import socket
import sys

import psutil
import pytest
from support import need
from support.world import NOBODY, OWN_ADDRESS, PYTHON, as_each_user, run_in_a_world, run_sandboxed

from actp.errors import ActpError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sandbox")
PORT = 8100
MB = 1 << 20
LOCAL = [
    *("10.1.2.3", "10.0.2.2", "10.0.2.77", "172.20.0.1", "192.168.1.1", "192.168.2.1"),
    *("100.64.0.1", "169.254.1.1", "127.0.0.1", OWN_ADDRESS, "198.51.100.8"),
]
LOCAL_IPV6 = ["::1", "fd12::1", "2001:db8::1", "::ffff:192.168.1.1"]
REACH = f"""
import socket, sys
for host in sys.argv[1:]:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, {PORT})[0]
        socket.socket(family, socket.SOCK_DGRAM).sendto(host.encode(), address)
    except OSError:
        pass
    try:
        socket.create_connection((host, {PORT}), 10)
        print(host)
    except OSError:
        pass
assert socket.socket(socket.AF_UNIX).connect_ex("\\0test")
"""


@pytest.fixture(autouse=True)
def programs_installed():
    need("bwrap"), need("slirp4netns")


def python(code, *words):
    return shlex.join([PYTHON, "-c", code, *map(str, words)])


def network(folder):
    hosts = [*LOCAL, *LOCAL_IPV6, "outside.test"]
    datagrams = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    datagrams.bind(("::", PORT))
    datagrams.settimeout(30)
    with (
        socket.create_server(("::", PORT), family=socket.AF_INET6, dualstack_ipv6=True),
        socket.create_server("\0test", family=socket.AF_UNIX),
    ):
        for host in [*LOCAL, "::1"]:  # so it is the sandbox that refuses them
            socket.create_connection((host, PORT), 10).close()
        script = f"{need('ip')} route flush type unreachable; touch made; {python(REACH, *hosts)}"
        done = run_sandboxed(folder, script, sandbox_read=[need("ip")])
        assert (done.returncode, done.stdout.split()) == (0, ["outside.test"]), done
        assert datagrams.recv(100) == b"outside.test"
        assert (folder / "project/made").stat().st_uid == os.geteuid()
        assert run_sandboxed(folder, "id -u").stdout != "0\n"

        reach = ["192.168.2.0/24", OWN_ADDRESS]
        done = run_sandboxed(folder, python(REACH, *hosts), sandbox_reach=reach)
        assert done.stdout.split() == ["192.168.2.1", OWN_ADDRESS, "outside.test"], done


@as_each_user
def test_the_network_leads_only_out_and_to_the_exceptions(user):
    run_in_a_world(network, user)


def closed_tun_device(folder):
    with pytest.raises(ActpError, match=r"needs /dev/net/tun.*mode 0666"):
        run_sandboxed(folder, "true")


def test_a_user_who_cannot_open_the_tun_device_is_told_what_to_do():
    run_in_a_world(closed_tun_device, NOBODY, tun_mode=0o600)


def resources(folder):
    for place in ("/tmp", "/dev/shm", "/dev"):
        fill = f"head -c {2 * MB} /dev/zero > {place}/full"
        assert run_sandboxed(folder, fill, sandbox_tmp=MB).returncode, place
    by_default = run_sandboxed(folder, "stat -f -c '%b * %S' /tmp; cat /proc/self/oom_score_adj")
    blocks, _, block_bytes, score = by_default.stdout.split()
    assert int(blocks) * int(block_bytes) < psutil.virtual_memory().total / 4
    assert score == "1000"

    hold = python("import sys, time; held = b'x' * int(sys.argv[1]); time.sleep(30)", 40 * MB)
    pair = f"mkfifo /tmp/end; for n in 1 2; do ({hold}; echo $? > /tmp/end) & done; cat /tmp/end"
    done = run_sandboxed(folder, pair, sandbox_memory=64 * MB)
    assert (done.returncode, done.stdout) == (0, "137\n"), done
    assert done.stderr.count("over 64 MB (sandbox_memory)") == 1

    fill = "import os, time; f = os.memfd_create('x'); os.posix_fallocate(f, 0, 80 << 20)"
    done = run_sandboxed(folder, python(f"{fill}; time.sleep(30)"), sandbox_memory=64 * MB)
    assert done.returncode == 137 and "(sandbox_memory)" in done.stderr, done
    segments = f"ipcmk -M {MB // 2} && ! ipcmk -M {MB}"
    assert run_sandboxed(folder, segments, sandbox_tmp=MB).returncode == 0

    many = "for n in $(seq 40); do sleep 30 & done; wait"
    done = run_sandboxed(folder, many, sandbox_processes=20)
    assert done.returncode and ("sandbox_processes" in done.stderr or "fork" in done.stderr), done


@as_each_user
def test_tmp_memory_and_processes_are_bounded(user):
    run_in_a_world(resources, user)
