"""Programs that Windows' Python runs for the tests. The first argument names one."""

import json
import os
import socket
import sys
import threading
from contextlib import suppress

READ_BYTES = 1 << 16


def say(**message):
    print(json.dumps(message), flush=True)


def hold(path):
    """Keeps a file open until a line comes, as a virus scanner or Excel does."""
    with open(path, "rb"):
        say(ready=True)
        sys.stdin.readline()


def tools():
    """An MCP server whose one tool says where it runs."""
    results = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
        "tools/list": {"tools": [{"name": "where", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": sys.platform}], "isError": False},
    }
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            say(jsonrpc="2.0", id=request["id"], result=results.get(request["method"], {}))


def ssh_agent(pipe, public_key):
    """An agent on a named pipe, which lists one key."""
    import _winapi
    import base64

    def sized(body):
        return len(body).to_bytes(4) + body

    answer = sized(b"\x0c\0\0\0\1" + sized(base64.b64decode(public_key)) + sized(b"on Windows"))
    while True:
        handle = _winapi.CreateNamedPipe(pipe, _winapi.PIPE_ACCESS_DUPLEX, 0, 255, 0, 0, 0, 0)
        say(ready=True)
        _winapi.ConnectNamedPipe(handle, False)
        threading.Thread(target=_answer_always, args=(handle, answer), daemon=True).start()


def _answer_always(handle, answer):
    import msvcrt

    with open(msvcrt.open_osfhandle(handle, 0), "r+b", buffering=0) as pipe:
        while pipe.read(READ_BYTES):
            pipe.write(answer)


def ssh(port, results):
    """The Windows side of `Windows.ssh_of`."""
    name = f"ssh-{os.urandom(4).hex()}"
    relay = socket.create_connection(("127.0.0.1", port))
    relay.sendall(json.dumps({"args": sys.argv[1:], "result": name}).encode() + b"\n")
    threading.Thread(target=_send_stdin, args=(relay,), daemon=True).start()
    with suppress(ConnectionError):
        while data := relay.recv(READ_BYTES):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    with open(os.path.join(results, name), "rb") as result:
        code = result.read(1)[0]
        os.write(2, result.read())
    os._exit(code)


def _send_stdin(relay):
    with suppress(OSError):
        while data := os.read(0, READ_BYTES):
            relay.sendall(data)
        relay.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
