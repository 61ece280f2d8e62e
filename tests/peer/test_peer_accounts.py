"""Without a token, a node's API answers only the node's own account."""

import json
import os
import socket
import subprocess
import sys

import pytest
from support.waiting import PATIENCE_SECONDS

from actp.system import accounts

TOKEN = "0123456789abcdef"
# The imports come first, because `nobody` may be unable to read this Python's files.
AS_NOBODY = """
import encodings.idna, http.client, json, os, pwd, socket, sys
os.setuid(pwd.getpwnam("nobody").pw_uid)
"""
CALL = """
host, port, method, path, body, headers = json.loads(sys.argv[1])
connection = http.client.HTTPConnection(host, port)
connection.request(method, path, body, {"Host": "localhost", **headers})
response = connection.getresponse()
print(json.dumps([response.status, json.load(response)]))
"""
WITHOUT_KERNEL_LOOKUP = "import actp.system.accounts as a; a._socket_uid = lambda *_: None\n"
WITHOUT_ANY_LOOKUP = (
    WITHOUT_KERNEL_LOOKUP + "a.psutil.pids = a.psutil.net_connections = (lambda *_: [])\n"
)

needs_root = pytest.mark.skipif(
    sys.platform == "win32" or os.geteuid() != 0, reason="only root can act as a second account"
)


def actp_with(patch):
    return [sys.executable, "-c", patch + "import actp.cli; actp.cli.main()"]


def call(node, host, path, body=None, *, as_nobody, headers=None):
    code = (AS_NOBODY if as_nobody else "import http.client, json, sys") + CALL
    request = [host, node.http_port, "POST" if body else "GET", path, body, headers or {}]
    argv = [sys.executable, "-c", code, json.dumps(request)]
    return json.loads(subprocess.check_output(argv, timeout=PATIENCE_SECONDS))


def need_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")


@needs_root
@pytest.mark.parametrize("patch", ["", WITHOUT_KERNEL_LOOKUP], ids=["kernel", "processes"])
@pytest.mark.parametrize("hosts", [["127.0.0.1", "::ffff:127.0.0.1"], ["::1"]], ids=["v4", "v6"])
def test_another_account_can_neither_read_nor_write(make_node, hosts, patch):
    need_ipv6()
    node = make_node("A", "--http-host", hosts[0], command=actp_with(patch))
    for host in hosts:
        for path, body in (("/recv", None), ("/link/rotate", "{}")):
            status, answer = call(node, host, path, body, as_nobody=True)
            assert status == 403 and "ACTP_PEER_TOKEN" in answer["error"]
        assert call(node, host, "/link", as_nobody=False)[1]["link"] == node.link


@needs_root
def test_a_token_lets_another_account_in(make_node):
    node = make_node("A", env={"ACTP_PEER_TOKEN": TOKEN})
    headers = {"Authorization": f"Bearer {TOKEN}"}
    assert call(node, "127.0.0.1", "/link", as_nobody=True, headers=headers)[0] == 200


@needs_root
def test_a_closed_socket_does_not_pass_for_roots():
    """Linux reports uid 0 for a connection whose client has closed it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = AS_NOBODY + f"socket.create_connection({listener.getsockname()}).close()"
        subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE_SECONDS)
        connection, client = listener.accept()
        with connection:
            server = accounts.endpoint(connection.getsockname())
            assert not accounts.is_own_account(accounts.endpoint(client), server)


def test_where_the_account_cannot_be_told_a_token_is_asked_for(make_node):
    node = make_node("A", command=actp_with(WITHOUT_ANY_LOOKUP))
    status, answer = node.call("/link")
    assert status == 403 and "ACTP_PEER_TOKEN" in answer["error"]
