"""The parts that plug into the server. Each module may have any of:

routes           served on the server's own URL, behind tokens
admin_routes     served to this machine's commands
running(server)  an async context manager, entered once the server listens
"""

import logging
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
    found = []
    for name in MODULES:
        try:
            found.append(import_module(name))
        except Exception as error:
            logging.getLogger(__name__).debug("%s is not loaded: %r", name, error)
    return found
