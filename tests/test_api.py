"""The server, held against api/openapi.yaml; its audit log; and how long transcripts are kept."""

import jsonschema
from ruamel.yaml import YAML
from support import ROOT, counted, wait_until

from actp.core.records import Happened
from actp.server import api, audit
from actp.server.doors import link

SPEC = YAML(typ="safe").load(ROOT / "api/openapi.yaml")
OPERATIONS = [(m, path) for path, item in SPEC["paths"].items() for m in item if m != "parameters"]


def test_every_route_is_described():
    routes = [*api.routes, *api.session_routes, *link.routes]
    assert {(route.method.lower(), route.path) for route in routes} <= set(OPERATIONS)


def test_every_operation_answers_as_described(server):
    client = server.connect()
    session = client.new_session()
    client.ask(session, "echo hi")
    wait_until(lambda: server.http("/api/v1/agents").json()["agents"][0]["status"] == "ready")
    for method, path in OPERATIONS:
        described, statuses = SPEC["paths"][path][method]["responses"], []
        for token, id in ((None, session), (server.token, "unknown"), (server.token, session)):
            response = server.http(path.format(agent="test", id=id), method.upper(), token)
            statuses.append(response.status)
            answer = described[str(response.status)]
            answer = SPEC["components"]["responses"]["Refused"] if "$ref" in answer else answer
            kind = response.headers["Content-Type"]
            schema = answer["content"][kind]["schema"] | {"components": SPEC["components"]}
            body = response.json() if kind == "application/json" else response.body.decode()
            jsonschema.validate(body, schema)
        assert statuses[0] == (200 if path == "/health" else 401)
        assert statuses[2] == (426 if path.endswith("/link") else 200)


def test_the_audit_log_is_rotated(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "ROTATE_BYTES", 1)
    write = audit.Audit(str(tmp_path / "logs"))
    for number in range(audit.KEPT_FILES + 2):
        write(Happened("cwd_rejected", None, {"cwd": f"/{number}\n"}))
    files = sorted((tmp_path / "logs").iterdir())
    assert [path.name for path in files] == [
        f"audit.jsonl.{n + 1}" for n in range(audit.KEPT_FILES)
    ]
    assert f'"cwd":"/{audit.KEPT_FILES + 1}\\n"' in files[0].read_text()


def test_pruning_spares_what_an_outbox_needs_and_a_replay_says_what_it_lacks(make_server):
    server = make_server(transcript_limit="500KB")
    proxy = server.proxy()
    client = server.connect(via=proxy)
    session = client.new_session()
    turn = client.prompt(session, "gate go\nflood 10000")
    wait_until(lambda: server.agent_received("session/prompt"))
    proxy.refuse()
    server.open_gate("go")
    wait_until(lambda: server.status()["sessions"][0]["state"] == "idle")
    server.restart()  # which prunes at once
    path = f"/api/v1/agents/test/sessions/{session}/transcript"
    wait_until(lambda: len(server.http(path).body) < 500 << 10)
    proxy.restore()
    assert turn.text() == counted(10000)
    second = server.connect()
    assert counted(10000).endswith(second.load(session))
    assert "beginning" in second.text(kind="agent_thought_chunk")


def test_prompts_are_audited_only_on_request(make_server):
    for wanted in (False, True):
        server = make_server(audit={"log_prompts": wanted})
        client = server.connect()
        client.ask(client.new_session(), "echo private")
        assert [entry["text"] for entry in server.audit("prompt")] == ["echo private"] * wanted
