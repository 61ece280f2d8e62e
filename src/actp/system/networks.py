"""Tells networks apart, and makes sockets in a sandbox's network.

Only a process with one thread can enter a user namespace, so a small helper enters the sandbox's.
For each byte that it reads, it sends back a new socket of that address family.
"""

import ctypes
import hashlib
import os
import socket
import subprocess
import sys
import threading

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
NS_GET_USERNS = 0xB701
ANSWER_SECONDS = 10.0
_START = "import sys; sys.path.append(sys.argv[1]); from actp.system.networks import main; main()"


def own_network() -> str:
    """The same for two processes only if they share one loopback."""
    parts = [socket.gethostname()]
    if sys.platform == "linux":
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
            parts = [file.read(), os.readlink("/proc/self/ns/net")]
    return hashlib.sha256("".join(parts).encode(errors="replace")).hexdigest()[:16]


def shares_our_network(pid: int) -> bool:
    """Raises OSError."""
    return sys.platform != "linux" or os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net")


class OtherNetwork:
    """The network of a process of ours. Every call blocks, and raises OSError."""

    def __init__(self, pid: int) -> None:
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair()
        self._control.settimeout(ANSWER_SECONDS)
        packages = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        with theirs:
            self._helper = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, packages, str(pid)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
            )

    def new_socket(self, family: int) -> socket.socket:
        if sys.platform != "linux":
            raise OSError("only Linux has other networks")
        with self._lock:
            self._control.sendall(bytes([family]))
            _, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
        if not descriptors:
            raise OSError("cannot make a socket in the sandbox's network")
        os.set_inheritable(descriptors[0], False)
        return socket.socket(fileno=descriptors[0])

    def close(self) -> None:
        self._control.close()
        self._helper.kill()
        self._helper.wait()


def main() -> None:
    if sys.platform != "linux":
        sys.exit(1)
    import fcntl

    network = os.open(f"/proc/{sys.argv[2]}/ns/net", os.O_RDONLY)
    owner = fcntl.ioctl(network, NS_GET_USERNS)
    setns = ctypes.CDLL(None).setns
    if setns(owner, CLONE_NEWUSER) or setns(network, CLONE_NEWNET):
        sys.exit(1)
    control = socket.socket(fileno=0)
    while request := control.recv(1):
        try:
            with socket.socket(request[0]) as made:
                socket.send_fds(control, [request], [made.fileno()])
        except OSError:  # such as for IPv6, where the kernel has none
            control.sendall(request)
