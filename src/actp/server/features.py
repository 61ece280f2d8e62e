"""The parts that plug into the server. Each module may have any of:

routes           served on the server's own URL, behind tokens
admin_routes     served to this machine's commands
running(server)  an async context manager, entered once the server listens
"""

from functools import cache
from importlib import import_module
from types import ModuleType

MODULES = (
    "actp.addons.audit",
    "actp.doors.link",
    "actp.doors.acp_websocket",
    "actp.doors.acp_http",
    "actp.doors.harness",
    "actp.doors.ahp",
    "actp.doors.chat",
    "actp.addons.notify",
    "actp.addons.tunnel",
    "actp.fleet.host",
)


@cache
def features() -> list[ModuleType]:
    """Imported by name and late, since they import the server in their turn."""
    return list(map(import_module, MODULES))
