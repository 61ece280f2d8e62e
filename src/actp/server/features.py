"""The parts that plug into the server. Each module may have any of:

routes           served on the server's own URL, behind tokens
admin_routes     served to this machine's commands
running(server)  an async context manager, entered once the server listens
"""

from functools import cache
from importlib import import_module
from types import ModuleType

MODULES = (
    "actp.server.doors.link",
    "actp.server.doors.acp_websocket",
    "actp.server.doors.acp_http",
    "actp.server.doors.harness",
    "actp.server.doors.ahp",
    "actp.server.doors.chat",
    "actp.server.notify",
    "actp.server.tunnel",
    "actp.fleet.host",
)


@cache
def features() -> list[ModuleType]:
    """Imported by name and late, since they import the server in their turn."""
    return list(map(import_module, MODULES))
