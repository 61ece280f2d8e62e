"""Exec bubblewrap, with its network, mounts and limits. Linux only, and the standard library only.

It runs under a keeper, in place of the agent. Its arguments are words of the form NAME=VALUE, `--`,
and bubblewrap's command. In that, `--bind-fd` and `--ro-bind-fd` are followed by a real path,
`--ro-bind-data` by the text itself, and `--seccomp` by hexadecimal digits. Those are opened here.

slirp              slirp4netns; without it, the host's network is kept
reach              a local network that stays within reach
lock               a workspace
folder; file, text a placeholder to create
source, mode, on   a real path to mount, how, and where, before bubblewrap starts
visible, granted   a folder whose sockets are covered, and a path whose sockets are not
processes, memory, segments   the limits; 0 is none
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` without its enums
import ctypes
import os
import sys

from actp.system import limits, mounts, placeholders, watchdog
from actp.system.exact_path import open_exactly
from actp.system.key_listener import PendingProxy
from actp.system.routes import RejectRoutes

assert sys.platform == "linux"

CLONE_NEWNS = 0x00020000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
MTU_BYTES = 65520
FAILED_EXIT_CODE = 126
SLIRP_ERROR_BYTES = 1000
TUN_DEVICE = "/dev/net/tun"


class Plan(dict[str, list[str]]):
    """The values that were given for each name."""

    def __missing__(self, name: str) -> list[str]:
        return self.setdefault(name, [])

    def number(self, name: str) -> int:
        return int(self[name][0])


def main() -> None:
    end = sys.argv.index("--")
    plan = Plan()
    for word in sys.argv[1:end]:
        name, _, value = word.partition("=")
        plan[name].append(value)
    bwrap, *options = sys.argv[end + 1 :]
    try:
        descriptors = _prepare(plan)
        _open_arguments(options)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.execv(bwrap, [bwrap, *descriptors, *options])
    except OSError as error:
        print(f"cannot make the sandbox: {error}", file=sys.stderr)
        sys.exit(FAILED_EXIT_CODE)


def _prepare(plan: Plan) -> list[str]:
    """Enters the namespaces that bubblewrap nests in, and returns more options for it."""
    key_proxy = PendingProxy()  # first, so that it stays outside the network and the limits
    _allow_open_files(len(sys.argv))
    sockets = mounts.SocketCovers(plan["visible"], plan["granted"])
    covers = zip(plan["source"], plan["on"], strict=True)
    read_only = [target for source, target in covers if source == target]
    guard = watchdog.Watchdog(plan.number("processes"), plan.number("memory"), read_only)
    network = None
    if plan["slirp"]:
        guard.routes = RejectRoutes(plan["reach"])
        guard.sockets = sockets  # in the host's network, new ones may be the agent's own
        network = PendingNetwork(plan["slirp"][0])
    else:
        _unshare(0)
    for workspace in plan["lock"]:
        placeholders.lock(workspace)
    files = dict(zip(plan["file"], plan["text"], strict=True))
    placeholders.create(dict.fromkeys(plan["folder"]) | files)
    mounts.mount_all(plan["source"], plan["mode"], plan["on"])
    sockets.update()
    mounts.share()
    options = ["--sync-fd", str(network.wait())] if network else []
    if guard.routes:
        guard.routes.update()
    key_proxy.listen()
    options += ["--info-fd", str(guard.fork())]
    limits.restrict(plan.number("processes"), plan.number("segments"))
    return options


def _open_arguments(options: list[str]) -> None:
    for index in range(options.index("--")):
        if options[index] in ("--bind-fd", "--ro-bind-fd"):
            descriptor = open_exactly(options[index + 1])
            os.set_inheritable(descriptor, True)
            options[index + 1] = str(descriptor)
        elif options[index] == "--ro-bind-data":
            options[index + 1] = str(_open_data(os.fsencode(options[index + 1])))
        elif options[index] == "--seccomp":
            options[index + 1] = str(_open_data(bytes.fromhex(options[index + 1])))


def _unshare(flags: int) -> None:
    """Moves to new user, mount and IPC namespaces, and those in `flags`."""
    id_files = {
        "setgroups": "deny",
        "uid_map": f"0 {os.geteuid()} 1",
        "gid_map": f"0 {os.getegid()} 1",
    }
    flags |= CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWIPC
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(f"user namespaces are not allowed ({os.strerror(ctypes.get_errno())})")
    for name, text in id_files.items():
        with open(f"/proc/self/{name}", "wb") as file:
            file.write(text.encode())


def _allow_open_files(count: int) -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, count)), hard))


def _memory_file() -> int:
    """From libc, since conda's and uv's builds of Python have no os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"actp", 0)
    if descriptor < 0:
        raise OSError(os.strerror(ctypes.get_errno()))
    return descriptor


def _open_data(data: bytes) -> int:
    descriptor = _memory_file()
    os.pwrite(descriptor, data, 0)
    return descriptor


class PendingNetwork:
    """Moves this process to a network that only leads out, once slirp4netns has started.

    slirp4netns must enter the user namespace that owns the network, and an ordinary user cannot
    enter bubblewrap's. So it is made here, and bubblewrap nests its own inside, from which the
    agent has no say over the network.
    """

    def __init__(self, slirp: str) -> None:
        if not os.access(TUN_DEVICE, os.R_OK | os.W_OK):  # as in containers, or with no udev
            raise OSError(
                f"its network needs {TUN_DEVICE}, which is missing or closed to this user. "
                "Give it mode 0666, as most systems do, or pass the device to the container"
            )
        unshared_read, unshared_write = os.pipe()  # tells the child that the namespaces exist
        self._ready, ready_write = os.pipe()  # slirp4netns says that the network is up
        exit_read, self._exit = os.pipe()  # slirp4netns exits when this is closed
        self._stderr = _memory_file()
        os.set_inheritable(self._stderr, False)
        pid = os.getpid()
        if os.fork() == 0:
            try:
                os.close(unshared_write)
                if os.read(unshared_read, 1):
                    _exec_slirp(slirp, pid, ready_write, exit_read, self._stderr)
            finally:
                os._exit(FAILED_EXIT_CODE)
        os.close(ready_write)
        _unshare(CLONE_NEWNET)
        os.write(unshared_write, b"1")

    def wait(self) -> int:
        """Returns a descriptor. The network lasts while that is open."""
        if not os.read(self._ready, 1):
            reason = os.pread(self._stderr, SLIRP_ERROR_BYTES, 0).decode(errors="replace")
            raise OSError(f"slirp4netns failed: {reason}")
        os.set_inheritable(self._exit, True)
        return self._exit


def _exec_slirp(slirp: str, pid: int, ready_fd: int, exit_fd: int, stderr: int) -> None:
    # The standard streams that we inherited belong to the agent.
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.dup2(stderr, 2)
    for descriptor in (ready_fd, exit_fd):
        os.set_inheritable(descriptor, True)
    flags = ["--configure", f"--mtu={MTU_BYTES}", "--disable-host-loopback", "--enable-seccomp"]
    pipes = [f"--ready-fd={ready_fd}", f"--exit-fd={exit_fd}"]
    os.execve(slirp, [slirp, *flags, *pipes, str(pid), "tap0"], {})
