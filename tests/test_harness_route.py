"""/agent/v1: a private process tree for each attachment, and the catalog of harnesses."""

import json
import signal
import sys

import pytest
from support import agent_entry, counted, gone, wait_until
from support.server import AGENT
from support.web import open_socket, socket_client
from websockets.exceptions import InvalidStatus

from actp.config.harnesses import add_harnesses
from actp.config.schema import Agent, ServerSettings, Workspace
from actp.errors import ActpError


@pytest.fixture
def server(make_server):
    return make_server(harness_route=True)


def attach(server, name="test"):
    return socket_client(server, f"/agent/v1/acp?harness={name}")


def refusal(server, query, token=...):
    with pytest.raises(InvalidStatus) as refused:
        open_socket(server, f"/agent/v1/acp{query}", token)
    return refused.value.response.status_code, refused.value.response.body.decode()


def test_it_is_off_until_asked_for_and_lists_what_the_token_may_use(make_server):
    server = make_server(agents=[agent_entry(), agent_entry("other")])
    assert server.http("/agent/v1/harnesses").status == 404
    assert refusal(server, "?harness=test")[0] == 404

    server.configure(harness_route=True)
    narrow = server.create_token("narrow", agents=["test"])
    assert server.http("/agent/v1/harnesses").json() == {"configured": ["other", "test"]}
    assert server.http("/agent/v1/harnesses", token=narrow).json() == {"configured": ["test"]}
    assert server.http("/agent/v1/harnesses", token=None).status == 401
    assert server.http("/agent/v1/harnesses", "POST").status == 404
    assert server.http("/agent/v1/acp?harness=test").status == 400
    assert refusal(server, "?harness=test", None)[0] == 401
    for query in ("", "?harness=nobody", "?harness=other"):
        assert refusal(server, query, narrow)[0] == 404


def test_attachments_share_nothing(server):
    first, second = attach(server), attach(server)
    pairs = [(client, client.new_session()) for client in (first, second) for _ in range(2)]
    turns = [client.prompt(s, f"stream {100 + n}") for n, (client, s) in enumerate(pairs)]
    assert [turn.text() for turn in turns] == [counted(100 + n) for n in range(4)]
    assert len({client.ask(session, "pid") for client, session in pairs}) == 2
    for other in (second, server.connect()):
        joining = other.setup("session/load", sessionId=pairs[0][1])
        assert "open in another client" in joining.error()["message"]


@pytest.mark.parametrize(("busy", "opener"), [("gate never", "load"), ("permission", "resume")])
def test_a_disconnect_ends_the_processes_and_keeps_the_session(server, busy, opener):
    first = attach(server)
    session = first.new_session()
    pids = [first.ask_json(session, prompt) for prompt in ("pid", "orphan")]
    first.prompt(session, f"echo busy\n{busy}")
    first.question() if busy == "permission" else first.wait_for_text("busy")
    first.kill()

    second = attach(server)
    replayed = second.setup(f"session/{opener}", sessionId=session).text()
    assert replayed.startswith(str(pids[0])) if opener == "load" else replayed == ""
    wait_until(lambda: all(map(gone, pids)))
    assert second.ask(session, "recall").startswith('recall: ["pid", "orphan"')
    assert second.ask_json(session, "pid") != pids[0]
    assert len(server.agent_received(f"session/{opener}")) == 1


def test_a_crash_closes_with_1011_after_the_last_output(server):
    client = attach(server)
    turn = client.prompt(client.new_session(), "crash")
    assert "exited with code" in turn.error()["message"]
    client.wait()
    assert client.text() == "Crashing now."
    assert client.stderr.startswith("closed 1011 agent test exited with code")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=["stop", "leave"])
def test_a_server_that_goes_closes_with_1001_and_ends_the_agent(server, how):
    client = attach(server)
    pid = client.ask_json(client.new_session(), "pid")
    [run] = [run for run in server.status()["runs"] if not run["spare"]]
    server.stop(how)
    client.wait()
    assert client.stderr.startswith("closed 1001")
    wait_until(lambda: gone(pid) and gone(run["keeperPid"]))


def test_the_catalog_adds_harnesses_with_only_their_own_environment(make_server):
    server = make_server(start=False, env={"CHOSEN": "yes", "PRIVATE": "no", "TERM": "dumb"})
    folder, catalog = server.folder("site"), server.root / "catalog.json"
    entry = {"command": sys.executable, "args": [str(AGENT)], "cwd": str(folder)}
    harnesses = {
        "my-agent": entry | {"inheritEnv": ["CHOSEN"], "env": {"TERM": "set"}},
        "unset": entry | {"inheritEnv": ["MISSING"]},
        "absent": entry | {"command": str(folder / "nothing")},
    }
    content = {"acpremote": "/opt/acpremote", "maxConnections": 1, "harnesses": harnesses}
    catalog.write_text(json.dumps(content, indent=1), "utf-8-sig", newline="\r\n")
    server.env["AGENT_CONFIG_PATH"] = str(catalog)
    server.start()

    assert server.http("/agent/v1/harnesses").json()["configured"] == sorted([*harnesses, "test"])
    for name, cause in (("unset", "MISSING"), ("absent", "not found")):
        status, body = refusal(server, f"?harness={name}")
        assert (status, cause in body) == (503, True)
    client = attach(server, "my-agent")
    session = client.new_session(cwd="actp://my-agent")
    assert client.ask_json(session, "cwd") == str(folder)
    env = client.ask_json(session, "env")
    assert env.keys() - {"LC_CTYPE"} == {"PATH", "HOME", "LANG", "TERM", "CHOSEN", "ACTP_RUN"}
    assert (env["CHOSEN"], env["TERM"]) == ("yes", "set")

    assert refusal(server, "?harness=test")[0] == 429
    client.close()
    wait_until(lambda: not server.status()["runs"])
    assert attach(server).new_session()


def test_an_invalid_catalog_stops_the_start(make_server):
    server = make_server(start=False)
    (server.root / "catalog.json").write_text('{"maxConnections": 0}')
    server.env["AGENT_CONFIG_PATH"] = str(server.root / "catalog.json")
    done = server.actp("serve")
    assert (done.returncode, "maxConnections" in done.stderr) == (1, True)


def catalog_with(name="pi", top={}, **entry):  # noqa: B006
    harnesses = {name: {"command": "/bin/pi", "cwd": "/srv"} | entry}
    return json.dumps({"maxConnections": 4, "harnesses": harnesses} | top).encode()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (None, "cannot read"),
        (catalog_with() + b" " * 65_536, "65,536 bytes"),
        (catalog_with() + b"{}", "trailing characters"),
        (catalog_with().decode().encode("utf-16"), "UTF-8"),
        (b'{\n"maxConnections": 4,\n// mine\n}', "line 3 is not valid JSON"),
        (b"\n", "empty or cut short"),
        (b"[]", "Expected `object`"),
        (catalog_with(top={"maxConnections": 65}), "maxConnections"),
        (catalog_with(top={"harnesses": {}}), "harnesses"),
        (catalog_with(top={"extra": 1}), "unknown field `extra`"),
        (catalog_with(extra=1), "harnesses.pi: Object contains unknown field `extra`"),
        (catalog_with("Bad Name"), "harnesses.Bad Name"),
        (catalog_with("taken"), "agent of this name"),
        (catalog_with("site"), "harnesses.site.cwd"),
        (catalog_with(command="pi"), "harnesses.pi.command"),
        (catalog_with(cwd="."), "harnesses.pi.cwd"),
        (catalog_with(args=[1]), "harnesses.pi.args[0]"),
        (catalog_with(env={"A": "\0"}), "harnesses.pi.env"),
        (catalog_with(env={"A=B": ""}), "harnesses.pi.env"),
        (catalog_with(inheritEnv=["ACTP_TOKEN"]), "harnesses.pi.inheritEnv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_the_catalog_is_named(tmp_path, monkeypatch, content, named):
    if content:
        (tmp_path / "catalog.json").write_bytes(content)
    monkeypatch.setenv("AGENT_CONFIG_PATH", str(tmp_path / "catalog.json"))
    settings = ServerSettings(agents=[Agent(id="taken")], workspaces=[Workspace("site", "/site")])
    with pytest.raises(ActpError) as error:
        add_harnesses(settings)
    assert named in str(error.value)
