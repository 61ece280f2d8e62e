"""An MCP server with one tool. As a program it speaks on stdio; `HttpMcpServer` is on loopback."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOOL = {"name": "ping", "description": "Answers", "inputSchema": {"type": "object"}}
STDIO_ENTRY = {"name": "stdio", "command": sys.executable, "args": [__file__], "env": []}


def answer(request):
    reply = {"jsonrpc": "2.0", "id": request["id"]}
    if request["method"] == "initialize":
        result = {
            "protocolVersion": request["params"]["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "test", "version": "1"},
        }
        return reply | {"result": result}
    if request["method"] == "tools/list":
        return reply | {"result": {"tools": [TOOL]}}
    return reply | {"error": {"code": -32601, "message": "method not found"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.keys.append(self.headers["X-Key"])
        body = json.dumps(answer(request)).encode() if "id" in request else b""
        self.send_response(200 if body else 202)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.send_error(405)

    def log_message(self, *_):
        pass


class HttpMcpServer(ThreadingHTTPServer):
    """`keys` has the X-Key header of each message."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.keys = []

    def entry(self, key):
        url = f"http://127.0.0.1:{self.server_port}/mcp"
        headers = [{"name": "X-Key", "value": key}]
        return {"type": "http", "name": "http", "url": url, "headers": headers}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (message := json.loads(line)):
            print(json.dumps(answer(message)), flush=True)
