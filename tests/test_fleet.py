"""Hosts and gateways on real NATS, set up as docs/guides/fleet.md says."""

import asyncio
import json
import re
import ssl
import subprocess
import sys
from contextlib import closing, suppress
from types import SimpleNamespace

import nats
import pytest
from support import agent_entry, counted, need, wait_until, web
from support.fleet import Fleet
from support.programs import run_actp
from test_usage import SPENDING_AGENT, cost, spend
from websockets.exceptions import InvalidStatus

from actp.config.schema import Nats
from actp.errors import ActpError
from actp.fleet.bus import Bus

PROMPT_BYTES = 20 << 20


@pytest.fixture
def fleet():
    with Fleet() as running:
        yield running


def hosts(fleet):
    listed = json.loads(fleet.actp("fleet", "status", "--json", check=True).stdout)["hosts"]
    return {host["name"]: host for host in listed}


def host_for(gateway, token, agent="test"):
    return gateway.http(f"/api/v1/agents?agent={agent}", token).json()["agents"][0]["host"]


def test_turns_survive_a_gateway_nats_and_a_host(fleet):
    ws1, ws2, ws3 = fleet.host("ws1"), fleet.host("ws2", fleet.websocket_url), fleet.host("ws3")
    servers, first, second = [ws1, ws2, ws3], fleet.gateway(), fleet.gateway()
    balancer = ws1.proxy()
    balancer._target = ("127.0.0.1", first.port)
    clients = [
        server.connect(f"ws{number}.test", via=balancer, token=fleet.token)
        for number, server in enumerate(servers, 1)
    ]
    parts, size = 5, 4000
    turns = [client.prompt(client.new_session(), f"bursts {parts} {size}") for client in clients]

    def burst(number):
        for server in servers:
            server.open_gate(f"burst-{number}")

    def arrives(number):
        for client in clients:
            client.wait_for_text(f" {number * size + 10} ")

    burst(0)
    arrives(0)
    balancer._target = ("127.0.0.1", second.port)
    burst(1)
    first.kill()
    arrives(1)

    burst(2)
    fleet.nats.kill()
    local = ws2.connect()
    assert local.ask(local.new_session(), "echo at home") == "at home"
    ws3.kill()
    ws3.start()  # with no NATS to ask, it must not take the fleet's tokens for revoked
    refusal = second.http("/api/v1/agents")
    assert (refusal.status, refusal.json()["error"]) == (503, "fleet_unavailable")
    fleet.nats.start()
    arrives(2)

    burst(3)
    ws1.kill()
    resuming = {"Actp-Link-Id": "ws1." + "0" * 48}
    refusal = second.http("/actp/v1/agents/test/link", headers=resuming)
    assert refusal.status == 503 and "host ws1 is offline" in refusal.json()["message"]
    ws1.start()
    arrives(3)

    burst(4)
    assert [turn.text() for turn in turns] == [counted(parts * size)] * 3
    for server in servers:
        prompts = [
            m["params"]["prompt"][0]["text"] for m in server.agent_received("session/prompt")
        ]
        assert prompts.count(f"bursts {parts} {size}") == 1


def test_a_gateway_adds_up_the_usage_of_every_host(fleet):
    servers = {name: fleet.host(name, agents=[SPENDING_AGENT]) for name in ("ws1", "ws2")}
    gateway = fleet.gateway()
    for name, server in servers.items():
        client = server.connect(f"{name}.test", via=gateway, token=fleet.token)
        session = client.new_session()
        spend(client, session, 100, cost(0.25)).result()
        alone = gateway.http(f"/api/v1/agents/{name}.test/sessions/{session}/usage", fleet.token)
        assert alone.json()["totalTokens"] == 100

    def report(*flags):
        command = ("usage", gateway.url, "--json", *flags)
        return servers["ws1"].client_actp(*command, token=fleet.token, check=True)

    [row] = json.loads(report("--since", "1h").stdout)["usage"]
    assert (row["turns"], row["totalTokens"], row["cost"]) == (2, 200, {"USD": 0.5})
    rows = json.loads(report("--by", "agent").stdout)["usage"]
    assert [row["agent"] for row in rows] == ["ws1.test", "ws2.test"]
    assert gateway.http("/api/v1/usage?since=ever", fleet.token).status == 400
    servers["ws2"].stop()
    partial = report()
    assert json.loads(partial.stdout)["total"]["turns"] == 1 and "offline: ws2" in partial.stderr


def test_dropped_and_small_messages_lose_nothing():
    def lossy(conf):
        """NATS drops one message in 50, each way, and takes 64 KiB at most."""
        for account, subject in (("fleet", "actp.to.>"), ("ws1", "actp.from.>")):
            mapping = f'mappings: {{"{subject}": [{{destination: "{subject}", weight: 98%}}]}}'
            conf = conf.replace(f"  {account} {{\n", f"  {account} {{\n{mapping}\n")
        return conf + "max_payload: 65536\n"

    async def delivered(count):
        async with await log_in(fleet, "admin") as client:
            arrivals = await client.subscribe("actp.to.nobody")
            for _ in range(count):
                await client.publish("actp.to.nobody")
            await client.flush()
            await client.flush()  # the first ping can overtake what was published
            return arrivals.pending_msgs

    with Fleet(lossy) as fleet:
        assert 1800 < asyncio.run(delivered(2000)) < 2000
        host, gateway = fleet.host("ws1"), fleet.gateway()
        host.url = gateway.url
        client = web.socket_client(host, token=fleet.token)  # a door that cannot resume
        session = client.new_session()
        image = {"type": "image", "mimeType": "image/png", "data": "A" * PROMPT_BYTES}
        assert client.ask_json(session, "size", image)[-1] == PROMPT_BYTES
        assert client.ask(session, "flood 30000") == counted(30000)


def test_a_user_keeps_the_least_loaded_host(fleet):
    both = [agent_entry(), agent_entry("rare")]
    ws1, ws2 = fleet.host("ws1"), fleet.host("ws2", agents=both)
    gateway, other_gateway = fleet.gateway(), fleet.gateway()

    def ada(*args):
        return ws1.client_actp(*args, token=fleet.token)

    ws1.connect()
    assert ada(f"test@{gateway.url}", "-p", "cwd").stdout.strip() == f'"{ws2.workspace}"'
    ws2.connect()
    assert host_for(other_gateway, fleet.token) == "ws2"
    assert "cwd" in ada(f"test@{gateway.url}", "-p", "recall", "--continue").stdout
    assert ada(f"ws1.test@{gateway.url}", "-p", "cwd").stdout.strip() == f'"{ws1.workspace}"'
    assert re.findall(r"ws\d\.test", ada("sessions", gateway.url).stdout) == [
        "ws1.test",
        "ws2.test",
    ]
    oldest = gateway.http("/api/v1/sessions").json()["sessions"][-1]["id"]
    assert str(ws2.workspace) in ada("sessions", gateway.url, "show", oldest).stdout
    listed = [line.split()[0] for line in ada("agents", gateway.url).stdout.splitlines()[1:]]
    assert sorted(listed) == ["rare", "test", "ws1.test", "ws2.rare", "ws2.test"]
    assert gateway.http("/api/v1/agents?agent=nobody").json()["error"] == "unknown_agent"

    boxed = fleet.create_token("boxed", "--workspaces", "elsewhere")
    assert gateway.http("/api/v1/agents?agent=test", boxed).status == 404
    said = [gateway.http("/api/v1/info", t).json()["sandboxed"] for t in (boxed, fleet.token)]
    assert said == [True, False]  # which `actp peer --agent` asks

    fleet.actp("fleet", "drain", "ws1", check=True)
    assert host_for(gateway, fleet.create_token("Bob the builder")) == "ws2"
    ws2.kill()
    for flags in ((), ("-p", "echo hi")):
        failed = ada(f"test@{gateway.url}", *flags)
        assert failed.returncode == 1
        assert "host ws2 is offline" in failed.stderr and "ws1.test" in failed.stderr
    for command in ("sessions", "agents"):
        assert "host ws2 is offline" in ada(command, gateway.url).stderr
    newcomer = fleet.create_token("eve")
    refusal = gateway.http("/api/v1/agents?agent=test", newcomer).json()["message"]
    assert "ws1 is drained, ws2 is offline" in refusal
    table = [re.split(r"  +", row)[:3] for row in fleet.actp("fleet", "status").stdout.splitlines()]
    assert table[1:] == [["ws1", "online, drained", "0"], ["ws2", "offline", "2"]]
    fleet.actp("fleet", "drain", "ws1", "--undo", check=True)
    fleet.actp("fleet", "move", "ada", "ws1", check=True)
    assert host_for(gateway, fleet.token) == host_for(gateway, newcomer) == "ws1"


def test_load_counts_only_users_with_a_token(fleet):
    fleet.host("ws1"), fleet.host("ws2")
    gateway, bob = fleet.gateway(), fleet.create_token("bob", "--hosts", "ws1")
    assert host_for(gateway, bob) == "ws1"
    assert "could use none of their agents" in fleet.actp("fleet", "move", "bob", "ws2").stderr
    fleet.actp("token", "revoke", "bob", check=True)
    assert hosts(fleet)["ws1"]["users"] == 0
    assert host_for(gateway, fleet.token) == "ws1"  # the first of two that are equally free
    again = fleet.create_token("bob", "--user", "bob")
    assert host_for(gateway, again) == "ws1"  # where his files are
    assert fleet.actp("fleet", "drain", "ws1").stderr.endswith(": ada, bob\n")


def test_an_http_connection_stays_on_its_host_after_a_move(fleet):
    ws1, ws2, gateway = fleet.host("ws1"), fleet.host("ws2"), fleet.gateway()

    def as_ada(path, method, **request):
        return gateway.http(path, fleet.token, method, **request)

    def folder_of(connection):
        with closing(connection.events()) as events:
            connection.prompt(connection.new_session(events), "cwd")
            return json.dumps(events.until_reply())

    team = SimpleNamespace(http=as_ada, port=gateway.port, token=fleet.token)
    before = web.HttpConnection(team)
    fleet.actp("fleet", "move", "ada", "ws2", check=True)
    assert str(ws1.workspace) in folder_of(before)
    assert str(ws2.workspace) in folder_of(web.HttpConnection(team))
    assert as_ada("/acp/test", "DELETE", headers=before.headers).status == 202


def test_tokens_are_scoped_apart_from_local_ones_and_revoked_everywhere(fleet):
    ws1, ws2, gateway = fleet.host("ws1"), fleet.host("ws2"), fleet.gateway()
    namesake = ws1.connect(token=ws1.create_token("ada"))
    private = namesake.new_session()
    clients = [
        server.connect(agent, via=gateway.url, token=fleet.token)
        for server, agent in ((ws1, "ws1.test"), (ws2, "ws2.test"))
    ]
    turns = [client.prompt(client.new_session(), "echo on\ngate never") for client in clients]
    assert "no session" in clients[0].setup("session/load", sessionId=private).error()["message"]
    assert ws1.http("/api/v1/info", token=fleet.token).status == 401
    assert gateway.http("/api/v1/info", ws1.token).status == 401
    assert gateway.http("/api/v1/info", None).status == 401
    assert "kept for a fleet" in ws1.actp("token", "create", "--name", "fleet:ada").stderr

    assert (
        "Choose one with --token: laptop, ada\n" in ws1.actp("pair", "--token", "fleet:ada").stderr
    )

    bot = fleet.create_token("bot", "--hosts", "ws2")
    assert host_for(gateway, bot) == "ws2"
    assert gateway.http("/actp/v1/agents/ws1.test/link", bot).status == 403
    assert "already a token" in fleet.actp("token", "create", "--name", "bot").stderr
    assert re.search(r"bot +ws2 ", fleet.actp("token", "list").stdout)

    fleet.actp("token", "revoke", "ada", check=True)
    assert all("was revoked" in turn.error()["message"] for turn in turns)
    assert gateway.http("/api/v1/info").status == 401
    assert namesake.ask(private, "echo still here") == "still here"
    assert gateway.http("/api/v1/sessions", fleet.create_token("ada")).json()["sessions"] == []
    heir = fleet.create_token("heir", "--user", "ada")
    assert len(gateway.http("/api/v1/sessions", heir).json()["sessions"]) >= len(turns)
    assert gateway.http("/api/v1/info").status == 401


def test_tokens_are_saved_once_the_disk_allows(fleet):
    """Or else the next restart would take them for revoked."""
    host = fleet.host("ws1")
    saved = host.home / "state/fleet.json"
    wait_until(lambda: "fleet:ada" in saved.read_text())
    saved.unlink()
    saved.mkdir()  # no file can take its place
    fleet.create_token("bob")
    wait_until(lambda: "fleet.json" in host.log())
    saved.rmdir()
    wait_until(lambda: saved.exists() and "fleet:bob" in saved.read_text())


def test_a_sandbox_never_holds_the_hosts_nats_password(fleet):
    """With it, an agent could ask its host for a link under any token's name."""
    need("bwrap")
    host = fleet.host("ws1", workspaces=[{"name": "project", "path": str(fleet.root)}])
    token = host.create_token("boxed", workspaces=["project"], sandbox=True)
    refusal = host.client_actp(f"test@{host.url}", "-p", "echo in", token=token)
    assert "since that holds" in refusal.stderr and "ws1.password" in refusal.stderr


def test_the_other_doors_and_no_token_past_the_gateway(fleet):
    host, gateway = fleet.host("ws1", harness_route=True), fleet.gateway()
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": web.INITIALIZE}

    def use_doors():
        protocol = f"bearer.{fleet.token}"
        for path in ("/acp/test", "/acp/ws1.test/ws", "/agent/v1/acp?harness=ws1.test"):
            with web.open_socket(gateway, path, None, subprotocols=[protocol]) as socket:
                socket.send(json.dumps(hello))
                assert socket.subprotocol == protocol and "result" in json.loads(socket.recv())
        with web.open_socket(gateway, f"/ahp?tkn={fleet.token}", None) as socket:
            socket.send(json.dumps(hello | {"method": "nonsense"}))
            assert "error" in json.loads(socket.recv())
        with pytest.raises(InvalidStatus, match="401"):
            web.open_socket(gateway, "/ahp?tkn=wrong", None)
        kind, body = {"Content-Type": "application/json"}, json.dumps(hello).encode()
        assert "result" in gateway.http("/acp/test", fleet.token, "POST", kind, body).json()
        assert gateway.http("/agent/v1/harnesses").json() == {"configured": ["test", "ws1.test"]}

    heard = overheard(fleet, "admin", use_doors)
    assert b"initialize" in heard and fleet.token.encode() not in heard
    assert fleet.token not in gateway.log() + host.log()


async def log_in(fleet, user):
    async def ignore(error):
        pass

    password = (fleet.root / f"{user}.password").read_text().strip()
    tls = ssl.create_default_context(cafile=fleet.root / "nats.pem")
    return await nats.connect(fleet.url, user=user, password=password, tls=tls, error_cb=ignore)


def overheard(fleet, user, action):
    """All that NATS lets `user` read while `action` runs."""

    async def listen():
        async with await log_in(fleet, user) as client:
            everything = await client.subscribe(">")
            await client.flush()
            await asyncio.to_thread(action)
            await client.flush()
            count = everything.pending_msgs
            return b"".join([(await everything.next_msg()).data for _ in range(count)])

    return asyncio.run(listen())


def test_the_documented_logins_can_do_only_their_own_work(fleet):
    host, gateway = fleet.host("ws1"), fleet.gateway()

    def work():
        assert gateway.http("/api/v1/agents").json()["agents"]

    assert b"/api/v1/agents" in overheard(fleet, "ws1", work)
    assert overheard(fleet, "ws2", work) == b""

    async def write(user):
        token = json.dumps({"name": "ada", "hash": "sha256:0", "hosts": ["*"]}).encode()
        async with await log_in(fleet, user) as client:
            for subject in ("$KV.actp_tokens.ada", "$KV.actp_hosts.ws3"):
                with suppress(nats.errors.Error):
                    await client.publish(subject, token)
            if user != "gateway":  # nor by having JetStream's answer sent there
                await client.publish(
                    "fleet.STREAM.INFO.KV_actp_tokens", reply="$KV.actp_tokens.ada"
                )
                await client.request("fleet.STREAM.INFO.KV_actp_tokens")
            await client.flush()

    for user in ("ws2", "gateway"):
        asyncio.run(write(user))
    work()
    assert list(hosts(fleet)) == ["ws1"] and host.status()["fleet"]["problem"] is None


@pytest.mark.full
def test_a_name_belongs_to_one_machine(fleet):
    first, gateway = fleet.host("ws1"), fleet.gateway()
    twin = fleet.host("ws1", joins=False, agents=[agent_entry("other")])
    wait_until(lambda: "connected to NATS" in twin.log())
    assert host_for(gateway, fleet.token) == "ws1"
    wait_until(lambda: "another machine has the name ws1" in twin.log())
    assert "is online" in fleet.actp("fleet", "remove", "ws1").stderr
    first.stop()
    fleet.actp("fleet", "remove", "ws1", check=True)
    wait_until(lambda: "joined as ws1" in twin.log())
    assert host_for(gateway, fleet.token, "other") == "ws1"


def test_mistakes_are_explained(fleet):
    for flags, url, words in [
        ((), "http://127.0.0.1:1", "must be like tls://"),
        ((), "tls://admin:secret@127.0.0.1", "out of the fleet's URL"),
        ((), f"tls://127.0.0.1:{fleet.reserve_port()}", "cannot connect to NATS"),
        (("--nats-password-file", "ws1.password"), None, "Authorization Violation"),
        (("--nats-password-file", "absent"), None, "cannot use absent"),
        (("--nats-ca", ""), None, "certificate verify failed"),
    ]:
        done = fleet.actp("fleet", "status", *flags, url=url)
        assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and words in done.stderr
    assert "there is no host 'ws9'" in fleet.actp("fleet", "drain", "ws9").stderr
    assert "no cluster" in fleet.actp("fleet", "replicate").stderr
    misnamed = fleet.actp("token", "create", "--name", "bob", "--hosts", "WS1", "--hosts", "ws2")
    assert misnamed.returncode == 1 and "no host can be named 'WS1'" in misnamed.stderr


def test_an_offline_host_is_named_once_and_the_token_is_not_blamed(fleet):
    host, gateway = fleet.host("ws1"), fleet.gateway()
    assert host_for(gateway, fleet.token) == "ws1"
    gateway.http("/ahp")  # names no agent, so the host is also kept for any
    assert "for: test. Files" in fleet.actp("fleet", "move", "ada", "ws1", check=True).stderr
    host.kill()
    env = fleet.env | {"ACTP_TOKEN": fleet.token}
    listed = run_actp("agents", gateway.url, env=env)
    assert listed.returncode == 1 and "no host that is online" in listed.stderr
    sought = run_actp("diff", f"port@{gateway.url}", env=env)
    assert sought.stderr.count("host ws1 is offline") == 1
    for command in ("sessions", "usage"):
        assert "that answered" in run_actp(command, gateway.url, env=env).stdout


def test_nats_in_clear_text_is_refused_off_loopback():
    with pytest.raises(ActpError, match="clear text"):
        Bus(Nats(url="nats://nats.invalid"), "unused", print)  # which does not dial


def test_one_machine_does_not_import_nats():
    code = (
        "import sys, actp.cli.token, actp.cli.gateway, actp.cli.fleet, actp.features;"
        "assert 'actp.fleet.host' in sys.modules;"
        "assert 'nats' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
