"""Exec bubblewrap, with its network, mounts and limits. Linux only, and the standard library only.

It runs under a keeper, in place of the agent. Its arguments are words of the form NAME=VALUE, `--`,
and bubblewrap's command. In that, `--bind-fd` and `--ro-bind-fd` are followed by a real path, and
`--ro-bind-data` by the text itself. Those are opened here.

slirp              slirp4netns; without it, the host's network is kept
reject             an address and a mask, as 16 hexadecimal digits, to make unreachable
source, mode, on   a real path to mount, "ro" or "rw", and where, before bubblewrap starts
processes, memory  the limits; 0 is none
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` without its enums
import ctypes
import os
import struct
import sys

from actp.system import limits
from actp.system.exact_path import open_exactly
from actp.system.key_listener import PendingProxy

assert sys.platform == "linux"

CLONE_NEWNS = 0x00020000
CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
MS_RDONLY = 1
MS_REMOUNT = 32
MS_BIND = 4096
MS_REC = 16384
LOCKED_MOUNT_FLAGS = 14  # nosuid, nodev and noexec, which a remount must repeat
AF_INET = 2
SOCK_DGRAM = 2
SIOCADDRT = 0x890B
RTF_UP_AND_REJECT = 0x0201
MTU_BYTES = 65520
FAILED_EXIT_CODE = 126
SLIRP_ERROR_BYTES = 1000
TUN_DEVICE = "/dev/net/tun"

_ROUTE = struct.Struct("L H2x4s8x 16x H2x4s8x H 64x")  # a `struct rtentry`: address, mask, flags


def main() -> None:
    end = sys.argv.index("--")
    plan: dict[str, list[str]] = {"reject": [], "source": [], "mode": [], "on": []}
    for word in sys.argv[1:end]:
        name, _, value = word.partition("=")
        plan.setdefault(name, []).append(value)
    bwrap, *options = sys.argv[end + 1 :]
    try:
        key_proxy = PendingProxy()  # first, so that it stays outside the network and the limits
        _allow_open_files(len(sys.argv))
        processes = int(plan["processes"][0])
        descriptors = ["--info-fd", str(limits.fork_watchdog(processes, int(plan["memory"][0])))]
        if "slirp" in plan:
            descriptors += ["--sync-fd", str(_unshare_network(plan["slirp"][0]))]
            _reject(plan["reject"])
        else:
            _unshare(0)
        key_proxy.listen()
        limits.restrict(processes)
        _mount_all(plan["source"], plan["mode"], plan["on"])
        _open_arguments(options)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.execv(bwrap, [bwrap, *descriptors, *options])
    except OSError as error:
        print(f"cannot make the sandbox: {error}", file=sys.stderr)
        sys.exit(FAILED_EXIT_CODE)


def _open_arguments(options: list[str]) -> None:
    for index in range(options.index("--")):
        if options[index] in ("--bind-fd", "--ro-bind-fd"):
            descriptor = open_exactly(options[index + 1])
            os.set_inheritable(descriptor, True)
            options[index + 1] = str(descriptor)
        elif options[index] == "--ro-bind-data":
            options[index + 1] = str(_open_text(options[index + 1]))


def _mount_all(sources: list[str], modes: list[str], targets: list[str]) -> None:
    """Makes mounts that bubblewrap takes along with the folder that holds them.

    It would read the whole mount table for each one that it made itself.
    """
    mount = ctypes.CDLL(None, use_errno=True).mount

    def attempt(source: int, target: str, flags: int) -> bool:
        place = open_exactly(target)
        names = (b"/proc/self/fd/%d" % descriptor for descriptor in (source, place))
        failed = mount(*names, None, ctypes.c_ulong(flags), None)
        os.close(place)
        return not failed

    opened = list(map(open_exactly, sources))  # first, since a mount may cover a later source
    for source, mode, target in zip(opened, modes, targets, strict=True):
        # The kernel insists on taking along the machine's own mounts, if the source has any.
        done = attempt(source, target, MS_BIND) or attempt(source, target, MS_BIND | MS_REC)
        if done and mode == "ro":
            kept = os.statvfs(source).f_flag & LOCKED_MOUNT_FLAGS
            done = attempt(source, target, MS_REMOUNT | MS_BIND | MS_RDONLY | kept)
        if not done:
            raise OSError(f"cannot mount {target}: {os.strerror(ctypes.get_errno())}")


def _reject(networks: list[str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    control = libc.socket(AF_INET, SOCK_DGRAM, 0)
    for network in map(bytes.fromhex, networks):
        route = _ROUTE.pack(0, AF_INET, network[:4], AF_INET, network[4:], RTF_UP_AND_REJECT)
        if libc.ioctl(control, SIOCADDRT, route):
            raise OSError(f"cannot close the local network: {os.strerror(ctypes.get_errno())}")
    os.close(control)


def _unshare(flags: int) -> None:
    """Moves to new user and mount namespaces, and those in `flags`."""
    id_files = {
        "setgroups": "deny",
        "uid_map": f"0 {os.geteuid()} 1",
        "gid_map": f"0 {os.getegid()} 1",
    }
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER | CLONE_NEWNS | flags):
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


def _open_text(text: str) -> int:
    descriptor = _memory_file()
    os.pwrite(descriptor, os.fsencode(text), 0)
    return descriptor


def _unshare_network(slirp: str) -> int:
    """Move to a network that only leads out. It lasts while the descriptor given back is open.

    slirp4netns must enter the user namespace that owns the network, and an ordinary user cannot
    enter bubblewrap's. So it is made here, and bubblewrap nests its own inside, from which the
    agent has no say over the network.
    """
    if not os.access(TUN_DEVICE, os.R_OK | os.W_OK):  # as in containers, and where no udev runs
        raise OSError(
            f"its network needs {TUN_DEVICE}, which is missing or closed to this user. "
            "Give it mode 0666, as most systems do, or pass the device to the container"
        )
    unshared_read, unshared_write = os.pipe()  # tells the child that the namespaces exist
    ready_read, ready_write = os.pipe()  # slirp4netns says that the network is up
    exit_read, exit_write = os.pipe()  # slirp4netns exits when this is closed
    slirp_stderr = _memory_file()
    os.set_inheritable(slirp_stderr, False)
    pid = os.getpid()
    if os.fork() == 0:
        try:
            os.close(unshared_write)
            if os.read(unshared_read, 1):
                _exec_slirp(slirp, pid, ready_write, exit_read, slirp_stderr)
        finally:
            os._exit(FAILED_EXIT_CODE)
    os.close(ready_write)
    _unshare(CLONE_NEWNET)
    os.write(unshared_write, b"1")
    if not os.read(ready_read, 1):
        reason = os.pread(slirp_stderr, SLIRP_ERROR_BYTES, 0).decode(errors="replace")
        raise OSError(f"slirp4netns failed: {reason}")
    os.set_inheritable(exit_write, True)
    return exit_write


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
