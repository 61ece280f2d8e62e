"""How an agent starts the shim of a forwarded MCP server, and what a sandbox must show for that."""

import os
import sys
from functools import cache

import msgspec

import actp
from actp.agents import programs

_START = (
    "import sys; sys.path += sys.argv[1:3]; "
    "from actp.agents.mcp_shim import main; main(*sys.argv[3:])"
)
_PACKAGES = [os.path.realpath(package.__path__[0]) for package in (actp, msgspec)]
_PYTHON = os.path.realpath(sys.executable)  # which needs no virtual environment


def command(socket_path: str) -> list[str]:
    """The MCP server's name and id go after it."""
    return [_PYTHON, "-I", "-S", "-B", "-c", _START, *map(os.path.dirname, _PACKAGES), socket_path]


@cache
def files() -> list[str]:
    return [*programs.needed_by([_PYTHON], os.defpath), *_PACKAGES]
