"""Where `actp up` keeps its programs on a host. `join` imports this, so it stays light.

programs/KIND-RANDOM/   one upload: actp, python, node or git. It is unused until it is linked
programs/current        a link to the actp in use, which is a virtual environment
programs/bin/           links to actp, and to the tools that the host lacked
programs/socket         a link to the server's private socket
programs/down           exists after `actp down`, and keeps connections from starting the server
"""

from actp.config.home import in_home

BUILD_FILE = "build"  # in an upload of actp: its version, and a digest of its source


def in_programs(*parts: str) -> str:
    return in_home("programs", *parts)
