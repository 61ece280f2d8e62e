"""A quick start: `initialize` travels with the upgrade, and a command makes one connection."""

import json
from contextlib import ExitStack

import pytest
from support import Proxy, wait_until
from support.fleet import Fleet
from support.nginx import nginx
from support.released import released_actp
from support.web import INITIALIZE, socket_url
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from actp.client import api
from actp.client.bridge import Bridge
from actp.client.bridge_state import BridgeState
from actp.client.target import Target
from actp.errors import Refused
from actp.net.tcp import Deadline
from actp.wire import rpc
from actp.wire.handshake import base64

FIRST = rpc.request("first", "initialize", INITIALIZE | {"_meta": {"mark": "early"}})
LINK = "/actp/v1/agents/test/link"


def times_initialized(server):
    return sum("early" in json.dumps(each) for each in server.agent_received("initialize"))


@pytest.mark.parametrize("way", ["direct", "released", "nginx", "gateway"])
def test_the_first_message_arrives_once(make_server, tmp_path, way):
    with ExitStack() as stack:
        if way == "gateway":
            fleet = stack.enter_context(Fleet())
            server = fleet.host("ws1")
            target = Target("server", fleet.gateway().url, fleet.token)
        else:
            server = make_server(start=False)
            server.start(**({"command": released_actp()} if way == "released" else {}))
            url = server.url
            if way == "nginx":
                url = stack.enter_context(nginx(tmp_path, url)) + "/agents"
            target = Target("server", url, server.token)
        received = []
        bridge = Bridge(target, "test", received.append)
        bridge.send(FIRST + b"\n")
        bridge.start()
        stack.callback(bridge.close)
        bridge.send(rpc.request("second", "session/list", {}) + b"\n")
        wait_until(lambda: b'"second"' in b"".join(received))
        assert b"".join(received).count(b'"id":"first"') == 1
        assert times_initialized(server) == 1


def test_the_server_answers_a_first_message_without_any_frame(server):
    def upgrade(header):
        headers = {"Authorization": f"Bearer {server.token}", "Actp-First-Message": header}
        return connect(
            socket_url(server, LINK), subprotocols=["actp.v1"], additional_headers=headers
        )

    with upgrade(base64(FIRST)) as socket:
        assert socket.response.headers["Actp-Last-Seq"] == "1"
        assert json.loads(socket.recv())["msg"]["id"] == "first"
    for header in ("not base64", base64(FIRST + b"\n" + FIRST)):
        with pytest.raises(InvalidStatus, match="400"):
            upgrade(header)
    assert times_initialized(server) == 1


def test_a_refused_upgrade_delivers_nothing(server):
    bridge = Bridge(Target("server", server.url, "actp_wrong"), "test", print)
    bridge.send(FIRST + b"\n")
    with pytest.raises(Refused):
        bridge.start()
    assert times_initialized(server) == 0


@pytest.mark.parametrize(
    ("line", "early"),
    [
        (FIRST, True),
        (rpc.request(1, "authenticate", {"methodId": "key"}), False),
        (rpc.request(1, "initialize", {"_meta": {"padding": "x" * 3000}}), False),
    ],
)
def test_only_a_short_initialize_goes_in_the_request(line, early):
    state = BridgeState("server", "client")
    state.client_sent(line + b"\n")
    assert ("Actp-First-Message" in state.next_action(0).headers) == early


def test_each_command_makes_one_connection(server):
    proxy = server.proxy()
    agent = f"test@{proxy.url}"

    def run(*args, input=""):
        before = proxy.connections
        done = server.client_actp(*args, input=input, check=True)
        assert proxy.connections - before == 1, args
        return done.stdout

    assert "one" in run(agent, "-p", "echo one")
    session = json.loads(run("sessions", proxy.url, "--json"))["sessions"][0]["id"]
    assert "two" in run(agent, "-p", "echo two", "--continue")
    assert "three" in run("attach", agent, input="echo three\n")
    assert "test" in run("agents", proxy.url)
    assert "three" in run("sessions", proxy.url, "show", session)
    run("sessions", proxy.url, "cancel", session)
    assert "Removed" in run("sessions", proxy.url, "rm", session)


def test_a_kept_connection_that_was_cut_is_replaced(server):
    with Proxy(server.port) as proxy:
        target = Target("server", proxy.url, server.token)
        target.connect_ahead()
        api.get_json(target, "/api/v1/info")
        proxy.cut()
        assert api.get_json(target, "/api/v1/agents")["agents"]
        assert proxy.connections == 2
        target.dialler().dial(Deadline(1)).close()
