"""The network fails, and nothing is lost or repeated."""

import json
import queue
import subprocess
import sys

import pytest
from support import counted, wait_until

from actp.client import bridge, bridge_state
from actp.client.target import Target
from actp.wire import connection


@pytest.fixture
def proxy(server):
    return server.proxy()


@pytest.fixture
def client(server, proxy):
    return server.connect(via=proxy)


def test_a_cut_in_mid_turn_loses_and_repeats_nothing(client, proxy):
    turn = client.prompt(client.new_session(), "stream 1000 1")
    client.wait_for_text(" 400 ")
    proxy.cut_and_wait()
    assert turn.text() == counted(1000)


def test_a_prompt_sent_while_offline_runs_once(server, client, proxy):
    session = client.new_session()
    proxy.refuse()
    turn = client.prompt(session, "echo hi")
    wait_until(lambda: proxy.refused > 1)
    proxy.restore()
    assert turn.text() == "hi"
    assert len(server.agent_received("session/prompt")) == 1


def test_a_prompt_whose_ack_is_lost_runs_once(server, client, proxy):
    session = client.new_session()
    proxy.drop("down")
    turn = client.prompt(session, "echo hi")
    wait_until(lambda: server.agent_received("session/prompt"))
    proxy.cut()
    assert turn.text() == "hi"
    assert client.ask(session, "recall") == 'recall: ["echo hi"]'


@pytest.mark.parametrize("lost", ["up", "down"])
def test_a_permission_waits_through_a_cut_and_is_answered_once(server, client, proxy, lost):
    turn = client.prompt(client.new_session(), "permission")
    question = client.question()
    proxy.cut_and_wait()
    wait_until(lambda: "reconnected" in client.stderr)
    proxy.drop(lost)
    client.choose(question)
    wait_until(lambda: proxy.dropped[lost])
    proxy.cut()
    assert turn.text() == "permission: allow"
    assert len(server.agent_received(None)) == len(client.received(question["method"])) == 1


def test_a_black_hole_is_noticed_while_a_request_is_open(client, proxy):
    session = client.new_session()
    proxy.black_hole()
    assert client.ask(session, "stream 20") == counted(20)
    assert "went silent" in client.stderr


@pytest.mark.full
def test_a_silent_turn_outlasts_every_timer_and_a_proxy_that_cuts_idle_sockets(make_server):
    server = make_server(idle_close="1s", prompt_timeout="1s")
    proxy = server.proxy(idle_limit=6)
    client = server.connect(via=proxy)
    assert client.prompt(client.new_session(), "stream 2 35000").text(timeout=60) == "0 1 "
    assert proxy.connections == 1


def test_output_of_an_agent_that_died_meanwhile_comes_before_the_error(server, client, proxy):
    turn = client.prompt(client.new_session(), "echo a\ngate go\nflood 3000\nexit 7")
    client.wait_for_text("a")
    proxy.refuse()
    server.open_gate("go")
    wait_until(lambda: server.audit("agent_exited"))
    proxy.restore()
    assert turn.error()["data"]["exitCode"] == 7
    assert client.text() == "a" + counted(3000)


def test_a_client_that_stops_reading_slows_nobody_and_misses_nothing(server):
    frozen, healthy = server.connect(), server.connect()
    session = frozen.new_session()
    frozen.stop_reading()
    turn = frozen.prompt(session, "flood 60000")
    wait_until(
        lambda: (
            server.status()["sessions"][0]["title"] and not server.status()["links"][0]["running"]
        )
    )
    assert server.status()["links"][0]["backlogBytes"] > 4 << 20
    assert healthy.ask(healthy.new_session(), "stream 50") == counted(50)
    frozen.resume_reading()
    assert turn.text() == counted(60000)


def test_a_backlog_past_the_spool_limit_ends_only_its_link(make_server):
    server = make_server(spool_limit="1MB")
    proxy = server.proxy()
    client = server.connect(via=proxy)
    turn = client.prompt(client.new_session(), "echo a\ngate go\nflood 20000")
    client.wait_for_text("a")
    proxy.refuse()
    server.open_gate("go")
    wait_until(lambda: server.audit("link_ended"))
    proxy.restore()
    assert "spool_limit" in turn.error()["message"]
    assert client.wait() == 1
    other = server.connect()
    assert other.ask(other.new_session(), "flood 20000") == counted(20000)


def test_a_long_time_offline_fails_requests_and_the_bridge_goes_on(server, proxy, monkeypatch):
    monkeypatch.setattr(bridge_state, "OFFLINE_SECONDS", connection.TICK_SECONDS * 2)
    arrived = queue.Queue()
    link = bridge.Bridge(
        Target("w", proxy.url, server.token),
        "test",
        lambda data: [arrived.put(json.loads(line)) for line in data.splitlines()],
    )

    def send(id, method, **params):
        link.send(
            json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).encode()
            + b"\n"
        )

    def prompt(id, text):
        send(id, "session/prompt", sessionId=session, prompt=[{"type": "text", "text": text}])

    link.start()
    send(1, "session/new", cwd="actp://project", mcpServers=[])
    session = arrived.get(timeout=30)["result"]["sessionId"]
    prompt(2, "gate go")
    wait_until(lambda: server.agent_received("session/prompt"))
    proxy.refuse()
    wait_until(lambda: proxy.refused)
    prompt(3, "echo withdrawn")
    errors = {m["id"]: m["error"] for m in (arrived.get(timeout=30), arrived.get(timeout=30))}
    assert "may still be running" in errors[2]["message"]
    assert "never sent" in errors[3]["message"]
    server.open_gate("go")
    wait_until(lambda: server.status()["sessions"][0]["state"] == "idle")
    proxy.restore()
    wait_until(lambda: server.status()["links"][0]["state"] == "attached")
    prompt(4, "recall")
    assert arrived.get(timeout=30)["params"]["update"]["content"]["text"] == 'recall: ["gate go"]'
    assert arrived.get(timeout=30)["id"] == 4  # the late reply to 2 was swallowed
    link.close()


def test_goodbye_gets_through_a_reconnect(server, client, proxy):
    proxy.drop("up")
    client.process.stdin.close()
    wait_until(lambda: proxy.dropped["up"])
    proxy.cut()
    assert client.wait() == 0
    assert wait_until(lambda: server.audit("link_ended"))[0]["code"] == "bye"


def test_a_token_given_as_a_variables_name_is_not_printed(server):
    refused = server.client_actp(f"test@{server.url}", "--token-env", server.token, input="")
    assert "a variable's name" in refused.stderr and server.token not in refused.stderr


def test_the_bridge_works_where_there_is_no_poll(server):
    code = "import select, sys; del select.poll; from actp.cli import main; sys.exit(main())"
    argv = [sys.executable, "-c", code, f"test@{server.url}"]
    client = server.client(argv, server.client_env | {"ACTP_TOKEN": server.token})
    client.initialize()
    assert client.ask_json(client.new_session(), "size" + " " * (8 << 20)) == [4 + (8 << 20)]


def test_the_bridge_imports_nothing_heavy(server):
    server.client_actp("remote", "add", "w", server.url, "--token-env", "ACTP_TOKEN")
    env = server.client_env | {"ACTP_TOKEN": server.token}
    for _ in range(2):  # the first start reads the YAML
        argv = [sys.executable, "-X", "importtime", "-m", "actp", "test@w"]
        done = subprocess.run(argv, env=env, input="", capture_output=True, text=True, check=True)
    imported = {
        line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()
    }
    assert "msgspec" in imported
    assert not imported & {
        "asyncio",
        "aiohttp",
        "click",
        "rich",
        "ruamel",
        "keyring",
        "ssl",
        "http",
        "logging",
    }
