"""The session list in pages: on the HTTP API, at a gateway, in the status and over AHP."""

from urllib.parse import urlencode

from support import agent_entry, wait_until
from support.ahp import ROOT, Bare
from support.chat_socket import visit_chat
from support.fleet import Fleet

from actp.fleet.paging import JoinedPage
from actp.server.sessions import PAGE_SESSIONS, Cursor, Query
from actp.server.status import RECENT_SESSIONS


def make_sessions(client, count):
    """Their ids, newest first."""
    made = []
    for _ in range(count):
        made.insert(0, client.new_session())
        client.ask(made[0], "echo hi")
    return made


def listed(server, token=..., **filters):
    """The ids on each page."""
    pages = []
    while True:
        answer = server.http("/api/v1/sessions?" + urlencode(filters), token=token).json()
        pages.append([session["id"] for session in answer["sessions"]])
        if "nextCursor" not in answer:
            return pages
        filters["cursor"] = answer["nextCursor"]


def test_pages_and_filters(make_server):
    server = make_server(agents=[agent_entry(), agent_entry("other")])
    stranger = server.create_token("stranger")
    ours = make_sessions(server.connect(), 4)
    theirs = make_sessions(server.connect(token=stranger), 1)
    others = make_sessions(server.connect("other"), 1)
    assert listed(server) == [others + ours]
    assert listed(server, limit=2) == [others + ours[:1], ours[1:3], ours[3:]]
    assert listed(server, agent="test", limit=2) == [ours[:2], ours[2:]]
    assert listed(server, agent="test", live="true", limit=3) == [ours[:3], ours[3:]]
    assert listed(server, agent="test", prefix=ours[2]) == [[ours[2]]]
    assert listed(server, prefix="%") == listed(server, user="stranger") == [[]]
    assert listed(server, stranger, limit=1) == [theirs]
    for bad in ("limit=0", "limit=1001", "limit=x", "cursor=x", "cursor=nan_1", "cursor=1_-1"):
        assert server.http("/api/v1/sessions?" + bad).json()["error"] == "bad_request"


def test_a_list_longer_than_a_page(server):
    client = server.connect()
    made = make_sessions(client, PAGE_SESSIONS + 2)
    assert listed(server) == listed(server, limit=1000) == [made]
    assert [session["id"] for session in server.status()["sessions"]] == made  # all are live
    server.stop()
    server.start()
    wait_until(lambda: listed(server, live="true") == [[]])
    status = server.status()
    assert [session["id"] for session in status["sessions"]] == made[:RECENT_SESSIONS]
    assert status["moreSessions"]
    visit_chat(server, made[-1])
    assert "hi" in server.actp("sessions", "show", made[-1], check=True).stdout
    with Bare(server) as ahp:
        ahp.initialize(initialSubscriptions=[ROOT])
        first = ahp.request("listSessions")
        rest = ahp.request("listSessions", cursor=first["nextCursor"])
        items = first["items"] + rest["items"]
        assert [item["_meta"]["actp/sessionId"] for item in items] == made
        assert "nextCursor" not in rest
        ahp.request("disposeSession", items[-1]["resource"])
        removed = ahp.wait_for(lambda message: message.get("method") == "root/sessionRemoved")
        assert removed["params"]["session"] == items[-1]["resource"]


def test_a_gateway_pages_across_its_hosts():
    with Fleet() as fleet:
        gateway = fleet.gateway()
        clients = [
            fleet.host(name).connect(f"{name}.test", via=gateway, token=fleet.token)
            for name in ("ws1", "ws2")
        ]
        made = [make_sessions(client, 1)[0] for client in clients * 2][::-1]
        assert listed(gateway, fleet.token, limit=3) == [made[:3], made[3:]]
        assert listed(gateway, fleet.token, agent="ws2.test", limit=1) == [[made[0]], [made[2]]]


def test_a_gateway_loses_no_session_among_those_of_one_time():
    times = [3.0, 2.0, 2.0, 2.0, 2.0, 2.0, 1.0]
    rows = [{"id": str(n), "agent": "a", "updatedAt": time} for n, time in enumerate(times)]
    answer = JoinedPage(Query(), 2, live=False).join(rows)
    found = answer["sessions"]
    while "nextCursor" in answer:
        answer = JoinedPage(Query(after=Cursor.parse(answer["nextCursor"])), 2, False).join(rows)
        found += answer["sessions"]
    assert found == rows


def test_the_chat_page_is_admitted_like_any_client(make_server):
    server = make_server(agents=[{"id": "gone", "command": "no-such-agent"}])
    answer = server.http(
        "/chat/sessions", "POST", body=b'{"agent": "gone", "workspace": "project"}'
    )
    assert (answer.status, answer.json()["error"]) == (503, "agent_unavailable")
    assert server.status()["links"] == []
