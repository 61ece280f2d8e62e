"""The chat page's socket, without a browser."""

import json

from .waiting import wait_until
from .web import open_socket


def visit_chat(server, session):
    """Open a session as the page does, and leave once it is shown."""
    path = f"/chat/socket?agent=test&session={session}"
    with open_socket(server, path, subprotocols=["actp.chat"], max_size=None) as page:
        wait_until(lambda: "heading" in json.loads(page.recv()))
