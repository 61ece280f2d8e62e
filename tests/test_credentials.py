"""Credentials that a client offers, and spares beside them."""

import asyncio

import psutil
import pytest
from support import agent_entry, run_actp, wait_until

import actp

SECRET = "made-up-secret-1234"
OFFER = ("--offer-env", "MODEL_KEY")
KEYS = {"MODEL_KEY": SECRET, "SECOND_KEY": "never offered"}
LENGTH = 'shell printf %s "${#MODEL_KEY},${#SECOND_KEY}"'  # so that no answer holds the secret
OFFERED, SERVERS_OWN = f"{len(SECRET)},0", "3,0"


@pytest.fixture
def server(make_server):
    return make_server(env={"MODEL_KEY": "own"}, agents=[agent_entry(credentials=list(KEYS))])


def lengths(client, session):
    return client.ask_json(session, LENGTH)["output"]


def spares(server):
    return [
        run["keeperPid"] for run in server.status()["runs"] if run["spare"] and run["keeperPid"]
    ]


@pytest.mark.parametrize("sandbox", [False, True])
def test_they_reach_one_process_and_no_file(server, sandbox):
    token = server.create_token("guest", sandbox=sandbox)
    unoffered = "0,0" if sandbox else SERVERS_OWN  # a sandbox does not get the owner's key
    plain = server.connect(token=token, env=KEYS)
    [spare] = wait_until(lambda: spares(server), "a spare")
    offering = server.connect("test", *OFFER, "--log-file", "~/log", token=token, env=KEYS)
    assert lengths(offering, offering.new_session()) == OFFERED
    assert lengths(plain, plain.new_session()) == unoffered
    assert spares(server) == [spare]

    later = server.connect(token=token)
    assert lengths(later, later.new_session()) == unoffered and spare not in spares(server)
    assert not any(SECRET in " ".join(process.cmdline()) for process in server.processes())
    files = [path for path in server.root.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_a_revive_asks_again_and_fails_if_no_watcher_can_answer(server):
    offering = server.connect("test", *OFFER, env=KEYS)
    session = offering.new_session()
    offering.prompt(session, "exit 3").error()
    assert lengths(offering, session) == OFFERED

    phone = server.connect()
    phone.load(session)
    server.stop()
    server.start()
    assert lengths(phone, session) == OFFERED, "the other watcher answers, once it is back"

    offering.close()
    phone.prompt(session, "exit 3").error()
    assert "`--offer-env MODEL_KEY`" in phone.prompt(session, "echo a").error()["message"]
    assert lengths(phone, phone.new_session()) == SERVERS_OWN
    back = server.connect("test", *OFFER, env=KEYS)
    assert lengths(back, session) == OFFERED


def test_connect_offers_them_too(server, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", SECRET)

    async def initialize():
        how = {"token": server.token, "offer_env": ["MODEL_KEY"]}
        async with actp.connect(f"test@{server.url}", **how) as transport:
            params = {"protocolVersion": 1}
            await transport.send(
                {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params}
            )
            assert "result" in await transport.receive()
            [run] = server.status()["runs"]
            return psutil.Process(run["keeperPid"]).children()[0].environ()["MODEL_KEY"]

    assert asyncio.run(initialize()) == SECRET


def test_a_name_that_the_agent_does_not_take_is_not_sent(server):
    env = server.client_env | KEYS | {"ACTP_TOKEN": server.token, "NODE_OPTIONS": "--inspect"}
    prompt = ["-p", 'shell echo "[$NODE_OPTIONS] ${#MODEL_KEY}"']
    done = run_actp(f"test@{server.url}", *OFFER, "--offer-env=NODE_OPTIONS", *prompt, env=env)
    assert f"[] {len(SECRET)}" in done.stdout and "does not take NODE_OPTIONS" in done.stderr


@pytest.mark.parametrize(
    ("given", "reason"), [("ABSENT", "ABSENT is not set"), (f"KEY={SECRET}", "variable's name")]
)
def test_a_bad_offer_is_refused_before_connecting(tmp_path, given, reason):
    env = {"HOME": str(tmp_path), "ACTP_TOKEN": "x"}
    done = run_actp("test@http://127.0.0.1:1", "--offer-env", given, env=env)
    assert done.returncode == 1 and reason in done.stderr and SECRET not in done.stderr


def test_a_value_past_the_limit_is_refused(server):
    client = server.bridge("test", *OFFER, env={"MODEL_KEY": "x" * 20_000})
    refusal = client.start("initialize", protocolVersion=1).error()["message"]
    assert "MODEL_KEY must be text of at most 16,384 characters" in refusal


def test_a_spare_goes_when_the_settings_change_or_it_is_idle(server):
    server.connect()
    [stale] = wait_until(lambda: spares(server), "a spare")
    assert len(server.agent_received("initialize")) <= 2, "the probe's and the client's"
    server.configure(agents=[agent_entry(env={"NEW": "1"})], idle_close="1s")
    wait_until(lambda: not psutil.pid_exists(stale), "the spare to stop")
    client = server.connect()
    assert client.ask_json(client.new_session(), "env")["NEW"] == "1"
    wait_until(lambda: spares(server), "a new spare")
    wait_until(lambda: not spares(server), "it to be dropped")


def test_no_spare_is_kept_from_before_a_login(make_server):
    server = make_server(agents=[agent_entry("test", "--needs-login")])
    client = server.connect()
    wait_until(lambda: spares(server), "a spare")
    client.setup("session/new").error()
    wait_until(lambda: not spares(server), "the spare to stop")
