"""What a server's operator needs: metrics, rotating a token, and a whole audit log."""

import json
import resource
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import wait_until
from support.fleet import Fleet

from actp.addons.audit import Audit
from actp.core import events


def samples(response):
    assert response.status == 200, response.body
    families = text_string_to_metric_families(response.body.decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_are_off_by_default_and_never_for_a_sandboxed_token(server):
    assert server.http("/metrics").status == 404
    server.configure(metrics=True)
    wait_until(lambda: server.http("/metrics").status == 200)
    assert server.http("/metrics", token=None).status == 401
    assert server.http("/metrics", token=server.create_token("bot", sandbox=True)).status == 403


def test_metrics_follow_what_happens(make_server):
    server = make_server(metrics=True)
    client = server.connect()
    session = client.new_session()
    client.ask(session, "echo a")
    client.prompt(session, "fail 1 no").error()
    client.prompt(session, "permission")
    client.question()
    found = samples(server.http("/metrics"))
    assert all(name.startswith("actp_") for name, *_ in found)
    for sample in (
        ("actp_turns_total", "test", "end_turn"),
        ("actp_turns_total", "test", "error"),
        ("actp_links", "test", "attached"),
        ("actp_sessions", "test", "waiting"),
        ("actp_questions", "test"),
    ):
        assert found[sample] == 1


def test_a_gateway_has_metrics_and_a_fleets_token_can_be_rotated():
    with Fleet() as fleet:
        host, gateway = fleet.host("ws1"), fleet.gateway("--metrics")
        client = host.connect(via=gateway.url, token=fleet.token)
        client.ask(session := client.new_session(), "echo before")
        found = samples(gateway.http("/metrics"))
        assert found["actp_host_online", "ws1"] == found["actp_host_links", "ws1"] == 1
        sandboxed = fleet.create_token("bot", "--workspaces", "project")
        assert gateway.http("/metrics", sandboxed).status == 403
        new = fleet.actp("token", "rotate", "ada", check=True).stdout.strip()
        assert gateway.http("/api/v1/info").status == 401
        assert host.connect(via=gateway.url, token=new).load(session) == "before"


@pytest.mark.parametrize("flags", [[], ["--keep-devices"]])
def test_rotating_keeps_the_settings_and_sessions_and_ends_the_old_secret(server, flags):
    path = server.home / "tokens.yaml"
    old = server.create_token("ci", max_links=3)
    digest = path.read_text().split("hash: ")[-1].split()[0]
    phone = f"- {{name: phone, hash: 'sha256:00', parent: ci, parent_hash: '{digest}'}}  # mine\n"
    path.write_text(path.read_text() + phone)
    server.reload()
    client = server.connect(token=old)
    client.ask(session := client.new_session(), "echo before")
    new = server.actp("token", "rotate", "ci", *flags, check=True).stdout.strip()
    assert server.http("/api/v1/info", token=old).status == 401
    assert client.wait() == 1
    assert server.connect(token=new).load(session) == "before"
    assert "max_links: 3" in path.read_text()
    assert ("phone" in server.actp("token", "list").stdout) == bool(flags)
    assert "no token 'nobody'" in server.actp("token", "rotate", "nobody").stderr


def test_each_tool_call_is_audited_once_though_nobody_was_asked(server):
    def update(kind, id, **fields):
        return "update " + json.dumps({"sessionUpdate": kind, "toolCallId": id, **fields})

    client = server.connect()
    session = client.new_session()
    client.ask(session, update("tool_call", "a", title="rm -r build"))
    client.ask(session, update("tool_call_update", "a", status="in_progress"))
    client.ask(session, update("tool_call_update", "a", status="failed"))
    client.prompt(session, "exit").error()
    client.load(session)  # the agent replays it
    client.ask(session, update("tool_call", "b", title="Read x", status="completed"))
    assert [(e["token"], e["title"], e["status"]) for e in server.audit("tool_call")] == [
        ("laptop", "rm -r build", "started"),
        ("laptop", "rm -r build", "failed"),
        ("laptop", "Read x", "completed"),
    ]


def test_a_full_disk_tears_no_line(tmp_path):
    audit, path = Audit(str(tmp_path)), tmp_path / "audit.jsonl"
    audit(events.AgentNeedsLogin("first"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 20, limits[1]))
    try:
        audit(events.AgentNeedsLogin("lost"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    audit(events.AgentNeedsLogin("last"))
    assert [json.loads(line)["agent"] for line in path.read_text().splitlines()] == [
        "first",
        "last",
    ]
