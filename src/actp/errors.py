"""The failures that a person can act on."""


class ActpError(Exception):
    """Says what failed and what to do. The command line prints it without a traceback."""


class Refused(ActpError):
    """A server turns a request down. `status` and `code` are those of the HTTP API."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class LoginNeeded(ActpError):
    """ssh cannot log in until the user acts. Trying again meanwhile does not reach the host."""


class StreamReset(ActpError):
    """A side stream has failed, or could not be opened. docs/reference/wire.md lists the codes."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def install_extra(name: str) -> str:
    """How to get an optional part. It names no package, since actp is installed from its source."""
    return (
        f"install actp with its `{name}` extra: in its folder, `pip install '.[{name}]'` "
        f"or `pipx install --force '.[{name}]'`"
    )


def final_error(stderr: bytes) -> str:
    """The message with which another actp process ended."""
    last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return last_line.removeprefix("actp: ")
