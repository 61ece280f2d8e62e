"""The base of the tests' stand-ins for web services."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .waiting import POLL_SECONDS


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


class LoopbackServer(ThreadingHTTPServer):
    """Listens on a free port, and serves in a thread for as long as a `with` lasts."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[POLL_SECONDS], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
