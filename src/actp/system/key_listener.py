"""The part of a sandbox's launcher that starts its key proxy. The standard library only.

The proxy is forked before the launcher leaves this machine's network. It then gets a socket that
listens on the sandbox's loopback, and does not load its code until somebody connects.
"""

import _socket
import ctypes
import os
import sys

ROUTE_VARIABLE = "ACTP_KEY_ROUTE"  # holds the key, so it must not pass the launcher
ADDRESS_MARK = "actp-key-proxy.invalid"  # in the agent's variables, stands for HOST:PORT
LOOPBACK = "127.0.0.1"
BACKLOG = 128
PR_SET_PDEATHSIG = 1
SIGKILL = 9  # the module `signal` is slow to import
DESCRIPTOR_BYTES = 4

_START = "import sys; sys.path.append(sys.argv[1]); from actp.net.key_proxy import main; main()"


class PendingProxy:
    """Forks the proxy, if the environment has a route for one. It ends with this process."""

    def __init__(self) -> None:
        self._to_proxy: _socket.socket | None = None
        if sys.platform != "linux" or ROUTE_VARIABLE not in os.environ:
            return
        self._to_proxy, to_launcher = _socket.socketpair()
        launcher = os.getpid()
        if os.fork() == 0:
            try:
                self._to_proxy.close()
                _become_proxy(to_launcher, launcher)
            finally:
                os._exit(1)
        to_launcher.close()
        del os.environ[ROUTE_VARIABLE]

    def listen(self) -> None:
        """Call this in the sandbox's network. It puts the address into the environment."""
        if sys.platform != "linux" or self._to_proxy is None:
            return
        listener = _socket.socket()
        listener.bind((LOOPBACK, 0))
        listener.listen(BACKLOG)
        descriptor = listener.fileno().to_bytes(DESCRIPTOR_BYTES, sys.byteorder)
        self._to_proxy.sendmsg([b"1"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor)])
        address = f"{LOOPBACK}:{listener.getsockname()[1]}"
        listener.close()
        self._to_proxy.close()
        for name, value in os.environ.items():
            if ADDRESS_MARK in value:
                os.environ[name] = value.replace(ADDRESS_MARK, address)


def _become_proxy(to_launcher: _socket.socket, launcher: int) -> None:
    """Execs the proxy, with the listening socket as its stdin."""
    import select

    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0)
    if sys.platform != "linux" or os.getppid() != launcher:
        return
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):  # they belong to the agent
        os.dup2(null, stream)
    _, [(_, _, descriptor)], _, _ = to_launcher.recvmsg(1, _socket.CMSG_SPACE(DESCRIPTOR_BYTES))
    listener = int.from_bytes(descriptor, sys.byteorder)
    os.dup2(listener, 0)
    os.close(listener)
    select.select([0], [], [])
    packages = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    os.execv(sys.executable, [sys.executable, "-I", "-c", _START, packages])
