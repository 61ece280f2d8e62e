"""The server, held against api/openapi.yaml; its audit log; and how long transcripts are kept."""

import jsonschema
from ruamel.yaml import YAML
from support import ROOT, counted, wait_until
from support.fleet import Fleet
from support.web import HttpConnection

from actp.addons import audit, metrics, usage
from actp.core import events
from actp.doors import acp_http, acp_websocket, ahp, harness, link, stream_link
from actp.server import api, logs
from actp.server.jobs import routes as jobs

SPEC = YAML(typ="safe").load(ROOT / "api/openapi.yaml")
OPERATIONS = [(m, path) for path, item in SPEC["paths"].items() for m in item if m != "parameters"]
# What a request with a token, but no other header and no body, gets where that is not 200.
BARE = {
    ("get", "/actp/v1/agents/{agent}/link"): 426,
    ("get", "/actp/v1/streams"): 426,
    ("post", "/api/v1/agents/{agent}/jobs"): 400,
    ("post", "/acp/{agent}"): 415,
    ("get", "/acp/{agent}"): 406,
    ("delete", "/acp/{agent}"): 400,
    ("get", "/acp/{agent}/ws"): 426,
    ("get", "/agent/v1/acp"): 404,
    ("get", "/ahp"): 426,
    ("get", "/metrics"): 404,
}


def described_status(method, path, response):
    """The response's status, once its headers and body are found to be as described."""
    answer = SPEC["paths"][path][method]["responses"][str(response.status)]
    if "$ref" in answer:
        answer = SPEC["components"]["responses"][answer["$ref"].rpartition("/")[2]]
    assert all(name in response.headers for name in answer.get("headers", ()))
    if response.body or "content" in answer:
        kind = response.headers.get_content_type()
        schema = answer["content"][kind]["schema"] | {"components": SPEC["components"]}
        body = response.json() if kind == "application/json" else response.body.decode()
        jsonschema.validate(body, schema)
    return response.status


def test_every_route_is_described():
    doors = link, stream_link, acp_http, acp_websocket, harness, ahp, metrics, usage, jobs
    routes = [*api.routes, *api.session_routes, *(route for door in doors for route in door.routes)]
    routes += jobs.outcome_routes
    # The harness route takes any method only to answer the others with 404.
    assert {(r.method.lower().replace("*", "get"), r.path) for r in routes} == set(OPERATIONS)


def test_every_operation_answers_as_described(make_server):
    server = make_server(harness_route=True)
    client = server.connect()
    session = client.new_session()
    client.ask(session, "echo hi")
    wait_until(lambda: server.http("/api/v1/agents").json()["agents"][0]["status"] == "ready")
    for method, path in OPERATIONS:
        statuses = []
        for token, id in ((None, session), (server.token, "unknown"), (server.token, session)):
            response = server.http(path.format(agent="test", id=id), method.upper(), token)
            statuses.append(described_status(method, path, response))
        assert statuses[0] == (200 if path == "/health" else 401)
        assert statuses[2] == BARE.get((method, path), 200)


def test_a_gateway_answers_as_described():
    with Fleet() as fleet:
        host, gateway = fleet.host("ws1", harness_route=True), fleet.gateway()
        host.connect("ws1.test", via=gateway, token=fleet.token).new_session()
        for method, path in OPERATIONS:
            for query in ("", "?agent=test&host=ws1", "?agent=nobody&host=nowhere&harness=test"):
                url = path.format(agent="ws1.test", id="unknown") + query
                described_status(method, path, gateway.http(url, method=method.upper()))
        for key, row in (("agents", "Agent"), ("sessions", "Session")):
            found = gateway.http(f"/api/v1/{key}").json()
            assert found["offline"] == [] and found[key][-1]["host"] == "ws1"
            assert found[key][-1].keys() <= SPEC["components"]["schemas"][row]["properties"].keys()


def test_a_connection_of_acps_transport_answers_as_described(server):
    path, connection = "/acp/{agent}", HttpConnection(server)
    assert described_status("post", path, connection.initialized) == 200
    assert described_status("post", path, connection.post("session/list")) == 202
    for status in (202, 404):
        response = server.http(connection.path, "DELETE", headers=connection.headers)
        assert described_status("delete", path, response) == status


def test_the_server_cuts_its_long_log_short_and_keeps_a_copy(make_server):
    server = make_server(start=False)
    log = server.home / "logs/service.log"
    log.parent.mkdir(exist_ok=True)
    log.write_bytes(b"x" * (logs.ROTATE_BYTES + 1))
    server.start()
    wait_until(lambda: log.stat().st_size == 0)
    assert log.with_suffix(".log.1").stat().st_size == logs.ROTATE_BYTES + 1


def test_the_audit_log_is_rotated(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "ROTATE_BYTES", 1)
    write = audit.Audit(str(tmp_path / "logs"))
    for number in range(audit.KEPT_FILES + 2):
        write(events.AgentNeedsLogin(f"/{number}\n"))
    files = sorted((tmp_path / "logs").iterdir())
    assert [path.name for path in files] == [
        f"audit.jsonl.{n + 1}" for n in range(audit.KEPT_FILES)
    ]
    assert f'"agent":"/{audit.KEPT_FILES + 1}\\n"' in files[0].read_text()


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
    client.prompt(session, "echo busy\ngate never")  # an idle session would be read from its agent
    client.wait_for_text("busy")
    second = server.connect()
    assert (counted(10000) + "busy").endswith(second.load(session))
    assert "beginning" in second.text(kind="agent_thought_chunk")


def test_prompts_are_audited_only_on_request(make_server):
    for wanted in (False, True):
        server = make_server(audit={"log_prompts": wanted})
        client = server.connect()
        client.ask(client.new_session(), "echo private")
        assert [entry["text"] for entry in server.audit("prompt")] == ["echo private"] * wanted
