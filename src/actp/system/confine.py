"""Exec bubblewrap, with a network of its own. Linux only, and the standard library only.

It runs under a keeper, in place of the agent. Arguments: slirp4netns, or "" to keep the host's
network; then bubblewrap's command, in which `--bind-fd` and `--ro-bind-fd` are followed by a real
path, and `--ro-bind-data` by the text itself. Those are opened here.
"""

import ctypes
import os
import signal
import sys

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
MTU_BYTES = 65520
FAILED_EXIT_CODE = 126
SLIRP_ERROR_BYTES = 1000
TUN_DEVICE = "/dev/net/tun"


def main() -> None:
    slirp, *argv = sys.argv[1:]
    try:
        sync_options = ["--sync-fd", str(_unshare_network(slirp))] if slirp else []
        _allow_open_files(len(argv))
        for index in range(argv.index("--")):
            if argv[index] in ("--bind-fd", "--ro-bind-fd"):
                descriptor = open_exactly(argv[index + 1])
                os.set_inheritable(descriptor, True)
                argv[index + 1] = str(descriptor)
            elif argv[index] == "--ro-bind-data":
                argv[index + 1] = str(_open_text(argv[index + 1]))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.execv(argv[0], [argv[0], *sync_options, *argv[1:]])
    except OSError as error:
        print(f"cannot make the sandbox: {error}", file=sys.stderr)
        sys.exit(FAILED_EXIT_CODE)


def _allow_open_files(count: int) -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, count)), hard))


def open_exactly(path: str) -> int:
    """Open a real path. Raises OSError if a sandbox has since put a link on the way to it."""
    descriptor = os.open(path, os.O_PATH)
    if os.readlink(f"/proc/self/fd/{descriptor}") != path:
        os.close(descriptor)
        raise OSError(f"{path} has become a link")
    return descriptor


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
    id_files = {
        "setgroups": "deny",
        "uid_map": f"0 {os.geteuid()} 1",
        "gid_map": f"0 {os.getegid()} 1",
    }
    if os.fork() == 0:
        try:
            os.close(unshared_write)
            if os.read(unshared_read, 1):
                _exec_slirp(slirp, pid, ready_write, exit_read, slirp_stderr)
        finally:
            os._exit(FAILED_EXIT_CODE)
    os.close(ready_write)
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER | CLONE_NEWNET):
        raise OSError(f"user namespaces are not allowed ({os.strerror(ctypes.get_errno())})")
    for name, text in id_files.items():
        with open(f"/proc/self/{name}", "w", encoding="ascii") as file:
            file.write(text)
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
