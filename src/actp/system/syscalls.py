"""A sandbox's system call filter, as a classic BPF program for seccomp.

It refuses what namespaces do not confine, and parts of the kernel that development tools do
without. Namespaces, mounts and ptrace stay, for debuggers and for agents' own sandboxes.
"""

import errno
import struct
from functools import cache

# Each call's number on x86-64, and in the generic table that newer architectures share.
_SOCKET = (41, 198)
_SOCKETPAIR = (53, 199)
_IOCTL = (16, 29)
_REFUSED = {
    "add_key": (248, 217),  # the session's keyring is inherited from the server
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),  # its operations would pass this filter by
    "io_uring_enter": (426, 426),
    "io_uring_register": (427, 427),
    "memfd_secret": (447, 447),
    "open_by_handle_at": (304, 265),
    "init_module": (175, 105),
    "finit_module": (313, 273),
    "delete_module": (176, 106),
    "kexec_load": (246, 104),
    "kexec_file_load": (320, 294),
}
# By machine: the kernel's AUDIT_ARCH value, and which of those numbers it uses.
ARCHITECTURES = {
    "x86_64": (0xC000003E, 0),
    "aarch64": (0xC00000B7, 1),
    "riscv64": (0xC00000F3, 1),
    "loongarch64": (0xC0000102, 1),
}
_FAMILIES = (1, 2, 10, 16)  # Unix, IPv4, IPv6 and netlink; vsock, for one, leads to the hypervisor
_TERMINAL_INPUT = (0x5412, 0x541C)  # TIOCSTI and TIOCLINUX
_X32_BIT = 0x40000000

# Offsets in `struct seccomp_data`. Those of arguments are of their low halves.
_NUMBER = 0
_ARCHITECTURE = 4
_FIRST_ARGUMENT = 16
_SECOND_ARGUMENT = 24

_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_FAIL = 0x00050000  # with an errno
_INSTRUCTION = struct.Struct("HBBI")


@cache
def program(machine: str) -> bytes:
    """Empty for a machine that is not in ARCHITECTURES."""
    if machine not in ARCHITECTURES:
        return b""
    architecture, column = ARCHITECTURES[machine]
    missing = _do(_RETURN, _FAIL | errno.ENOSYS)
    allow = _do(_RETURN, _ALLOW)
    by_family = [
        _do(_LOAD, _FIRST_ARGUMENT),
        *(_when(family, allow) for family in _FAMILIES),
        _do(_RETURN, _FAIL | errno.EAFNOSUPPORT),
    ]
    by_request = [
        _do(_LOAD, _SECOND_ARGUMENT),
        *(_when(request, _do(_RETURN, _FAIL | errno.EPERM)) for request in _TERMINAL_INPUT),
        allow,
    ]
    by_number = [
        _do(_LOAD, _NUMBER),
        _when(_X32_BIT, missing, test=_JUMP_IF_AT_LEAST),
        *(_when(numbers[column], missing) for numbers in _REFUSED.values()),
        _when(_SOCKET[column], *by_family),
        _when(_SOCKETPAIR[column], *by_family),
        _when(_IOCTL[column], *by_request),
        allow,
    ]
    return _do(_LOAD, _ARCHITECTURE) + _when(architecture, *by_number) + missing


def _do(operation: int, value: int) -> bytes:
    return _INSTRUCTION.pack(operation, 0, 0, value)


def _when(value: int, *steps: bytes, test: int = _JUMP_IF_EQUAL) -> bytes:
    """Runs `steps` if what was last loaded passes the test, and skips them otherwise."""
    body = b"".join(steps)
    return _INSTRUCTION.pack(test, 0, len(body) // _INSTRUCTION.size, value) + body
