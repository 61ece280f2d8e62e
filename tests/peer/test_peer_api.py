"""The HTTP API, on one pair of nodes."""

import json
import sys
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support import run_actp, wait_until
from support.nodes import Node
from support.server import http, reserve_port

from actp import ActpError, RelayClient
from actp.peer.sdk import RelayError

SKILLS = '[{"id": "review", "tags": ["code"], "input_modes": ["text"]}, {"id": "test"}]'
TOKEN = "a-made-up-token-for-tests"


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    home = tmp_path_factory.mktemp("nodes")
    with closing(Node(home, "A", "--skills", SKILLS)) as a, closing(Node(home, "B")) as b:
        b.start().client.connect(a.start().link)
        yield a, b


@pytest.fixture
def pair(nodes):
    yield nodes
    for node in nodes:
        node.wait_for(queued=0)
    for node in nodes:
        node.client.recv_messages(1000)


def open_stream(node, path, headers=None):
    request = urllib.request.Request(node.url + path, headers=headers or {})
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30)


def message(**fields):
    return {"role": "user", "text": "x", **fields}


def nested(depth):
    return b'{"role":"user","content":%b}' % (b"[" * depth + b"]" * depth)


REFUSED = {
    "not JSON": ("/message:send", b"{", 400),
    "not UTF-8": ("/message:send", b'{"role":"user","text":"\xff"}', 400),
    "not an object": ("/message:send", [], 400),
    "no role": ("/message:send", {"text": "x"}, 400),
    "bad role": ("/peer/peer_001/send", message(role="root"), 400),
    "no content": ("/message:send", {"role": "user", "parts": []}, 400),
    "parts not a list": ("/message:send", message(parts="x"), 400),
    "bad part": ("/message:send", message(parts=[{"type": "text", "content": 1}]), 400),
    "file without url": ("/message:send", message(parts=[{"type": "file"}]), 400),
    "bad id": ("/message:send", message(message_id=7), 400),
    "deep": ("/message:send", nested(200), 400),
    "very deep": ("/message:send", nested(100_000), 400),
    "unknown peer": ("/message:send", message(peer_id="peer_009"), 404),
    "unknown peer in path": ("/peer/nobody/send", {}, 404),
    "peer look-up": ("/peer/nobody", None, 404),
    "oversize": ("/message:send", message(text="é" * (1 << 19)), 413),
    "oversize with envelope": ("/message:send", message(text="x" * ((1 << 20) - 50)), 413),
    "no link": ("/peers/connect", {}, 400),
    "other scheme": ("/peers/connect", {"link": "acp+wss://127.0.0.1/acp/tok_1"}, 400),
    "bad port": ("/peers/connect", {"link": "acp://127.0.0.1:99999/tok_1"}, 400),
    "reply to nothing": ("/reply", {"correlation_id": "none", "content": "x"}, 404),
    "bad number": ("/recv?limit=-1", None, 400),
    "bad wait": ("/recv?wait=nan", None, 400),
    "bad since": ("/stream?since=x", None, 400),
    "bad state": ("/tasks?status=nope", None, 400),
    "unknown task": ("/tasks/none", None, 404),
    "left out": ("/webhooks/register", {}, 404),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_input_is_refused_and_sends_nothing(pair, case):
    (path, body, expected), before = REFUSED[case], pair[0].client.status()["server_seq"]
    status, answer = pair[0].call(path, body)
    assert (status, answer["ok"]) == (expected, False)
    assert answer["error_code"].startswith("ERR_") and answer["error"] == answer["message"]
    assert pair[0].client.status()["server_seq"] == before


def test_links_that_do_not_work_fail_at_connect(pair):
    a, b = pair
    holder, dead_port = reserve_port()
    start, secret, pin = a.link[:-96], a.link[-96:-64], a.link[-64:]
    with holder:
        for link, status, words in [
            (a.link.replace(f":{a.ws_port}/", f":{dead_port}/"), 503, "no node answers"),
            (a.link.replace(f":{a.ws_port}/", f":{a.http_port}/"), 503, "no node answers"),
            (start + "0" * 32 + pin, 403, "token"),
            (start + secret + "0" * 64, 403, "not the one that made this link"),
            (start + secret, 400, "--plaintext"),
            (b.link, 400, "own link"),
        ]:
            with pytest.raises(RelayError, match=words) as refused:
                b.client.connect(link)
            assert refused.value.status == status
    assert b.call("/peers/connect", {"link": a.link})[1]["already_connected"]
    assert [len(node.client.peers()) for node in pair] == [1, 1]


def test_web_pages_are_refused(pair):
    a = pair[0]
    for header in (
        {"Origin": "https://evil.example"},
        {"Origin": "null"},
        {"Host": f"evil.example:{a.http_port}"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert a.call("/link", headers=header)[0] == 403
    assert a.call("/link", headers={"Host": f"localhost:{a.http_port}"})[1]["link"] == a.link


def test_off_loopback_the_api_needs_a_token_and_has_tls(make_node, pair):
    # Told that 127.0.0.1 is not loopback, the node takes that road without leaving this machine.
    code = "import actp.cli, actp.peer.app as a; a.is_loopback = lambda _: False; actp.cli.main()"
    command = [sys.executable, "-c", code]
    with pytest.raises(AssertionError, match="ACTP_PEER_TOKEN"):
        make_node("Open", command=command)
    node = make_node("Far", command=command, env={"ACTP_PEER_TOKEN": TOKEN})
    url = node.greeting.partition("API is at ")[2].split()[0]
    assert url.startswith("https://") and node.actp("link").stdout.strip() == node.link
    with RelayClient(url, token="wrong") as client, pytest.raises(RelayError, match="Bearer"):
        client.link()
    with pytest.raises(ActpError, match="does not match its pin"):
        RelayClient(url[:-64] + "0" * 64, token=TOKEN).link()
    taken = ["--ws-host", "127.0.0.1", "--ws-port", node.ws_port]
    assert "another with --ws-port" in run_actp("peer", *taken, env=node.env).stderr


def test_the_card_and_skills(pair):
    a, b = pair
    card = a.call("/.well-known/acp.json")[1]
    assert (card["name"], card["protocol"], card["peer"]["name"]) == ("A", "acp", "B")
    assert card["capabilities"]["acks"] and card["capabilities"]["push_notifications"] is False
    assert b.client.peer("peer_001")["agent_card"] == card["self"]
    for path in card["endpoints"].values():
        if path != "/stream":
            path = path.replace("{id}", "peer_001")
            assert a.call(path)[0] == 200 or a.call(path, b"{")[0] == 400
    assert [skill["name"] for skill in a.call("/skills?tag=code")[1]["skills"]] == ["review"]
    assert a.call("/skills?limit=1")[1]["next_offset"] == 1
    queries = [{}, {"constraints": {"input_mode": "file"}}, {"skill_id": "dance"}]
    answers = [a.call("/skills/query", {"skill_id": "review"} | query)[1] for query in queries]
    assert [x["support_level"] for x in answers] == ["supported", "partial", "unsupported"]


def test_inbox_history_and_context(pair):
    a, b = pair
    parts = [{"type": "text", "text": "é"}, {"type": "data", "data": {"n": 1}, "extra": True}]
    body = (
        b"\xef\xbb\xbf" + json.dumps(message(parts=parts, message_id="m", context_id="c")).encode()
    )
    assert b.call("/message:send", body) == b.call("/message:send", body)
    assert b.call("/message:send", message(message_id="m"))[0] == 409
    b.client.send("x" * 1_000_000)
    b.wait_for(queued=0)
    assert a.call("/messages?role=user")[1]["total"] == 2 and b.client.recv_messages() == []

    taken = a.call("/recv?limit=1&receipt=r")[1]
    assert taken == a.call("/recv?limit=1&receipt=r")[1] and taken["remaining"] == 1
    [entry] = taken["messages"]
    assert (entry["from"], entry["text"], entry["parts"][0]["text"]) == ("B", "é", "é")
    assert entry["raw"]["parts"][1] == {"type": "data", "content": {"n": 1}, "extra": True}
    assert len(a.texts()[0]) == 1_000_000
    a.client.send("noted", context_id="c")
    assert [m.text for m in a.client.history(context_id="c")] == ["é", "noted"]
    assert [m.direction for m in a.client.history(2)] == ["inbound", "outbound"]


def test_the_stream_resumes_and_suits_a_reader_of_blocks(pair):
    a, b = pair
    with open_stream(a, "/stream") as live:
        seen = live.read(512)
        b.client.send("één")
        while b"\\u00e9n" not in seen:
            seen += live.read(512)
    assert seen.isascii()
    b.client.send("two")
    first, second = a.take(2)
    assert next(a.client.stream(since=first.seq))["message_id"] == second.message_id
    with open_stream(a, "/stream?since=0", {"Last-Event-ID": str(first.seq)}) as resumed:
        ids = (line for line in resumed if line.startswith(b"id:"))
        assert [int(next(ids)[3:]) for _ in range(2)] == [first.seq, second.seq]


def test_request_and_reply(pair):
    a, b = pair
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(b.call, "/message:send", message(sync=True, create_task=True))
        [question] = a.take()
        assert (
            a.call("/reply", {"correlation_id": question.correlation_id, "content": "y"})[0] == 200
        )
        answer = asking.result()[1]
    assert (answer["reply"]["content"], answer["task"]["status"]) == ("y", "completed")
    assert a.client.wait_for_task(question.task_id).artifacts == answer["task"]["artifacts"]
    assert b.call("/message:send", message(sync=True, timeout=0))[0] == 408
    a.client.reply(a.take()[0], "late")
    assert b.texts() == ["late"]


def test_a_task_stays_in_step(pair):
    a, b = pair
    id = b.client.create_task({"text": "translate"}, delegate=True).task_id
    assert [(m.text, m.task_id) for m in a.take()] == [("translate", id)]
    with open_stream(b, f"/tasks/{id}:subscribe") as events:
        assert a.call(f"/tasks/{id}:update", {"status": "lost"})[0] == 400
        a.client.update_task(id, "input_required")
        wait_until(lambda: b.client.get_task(id).status == "input_required")
        b.client.continue_task(id, "into French")
        assert a.texts() == ["into French"]
        wait_until(lambda: a.client.get_task(id).status == "working")
        a.call(f"/tasks/{id}:update", {"state": "completed", "output": {"n": 1}, "artifact": "fin"})
        names = [line.split()[1].decode() for line in events if line.startswith(b"event:")]
    assert names[-2:] == ["acp.task.artifact", "acp.task.status"]
    for task in (a.client.get_task(id), b.client.get_task(id)):
        assert task.is_terminal()
        assert (task.status, task.output, task.artifacts) == ("completed", {"n": 1}, ["fin"])
        assert task.payload == {"text": "translate"}
    assert a.call(f"/tasks/{id}:update", {"status": "failed"})[0] == 409
    status, refusal = a.call(f"/tasks/{id}:cancel", {})
    assert status == 409 and "ERR_TASK_NOT_CANCELABLE" in refusal["error"]
    for node in pair:
        node.wait_for(queued=0)  # an acknowledgement on its way would change the peer's counts
    for key in ("tasks", "peers", "skills"):  # urllib sends no Accept header
        assert http("GET", f"{a.url}/{key}", None).json() == a.call(f"/{key}")[1][key]

    id = b.client.send("never mind", create_task=True)["task"]["id"]
    assert b.client.cancel_task(id).status == a.client.wait_for_task(a.take()[0].task_id).status
    id = b.call("/tasks", {"description": "d"})[1]["id"]
    b.call(f"/tasks/{id}", method="DELETE")
    failed = b.call(f"/tasks/{id}")[1]
    assert (failed["ok"], failed["error"], failed["description"]) == (True, "deleted", "d")


def test_a_peer_cannot_reach_a_task_that_is_not_its_own(pair):
    a, b = pair
    status, made = a.call("/tasks", {"task_id": "same", "title": "mine"})
    assert (status, made["id"], made["status"]) == (201, "same", "submitted")
    b.client.send("theirs", task_id="same")
    b.client.cancel_task("same")
    assert a.client.wait_for_task(a.take()[0].task_id).status == "canceled"
    assert a.client.get_task("same").status == "submitted"
    page = a.call("/tasks?limit=1")[1]
    assert a.call(f"/tasks?limit=1&cursor={page['next_cursor']}")[1]["tasks"][0]["id"] == "same"
    assert [task.task_id for task in a.client.tasks("submitted")] == ["same"]


def test_changes_that_cross_end_the_same_on_both_nodes(pair):
    a, b = pair
    id = b.client.send("work", create_task=True)["task"]["id"]
    a.take()
    a.kill()
    b.client.cancel_task(id)
    b.kill()
    a.start().client.update_task(id, "completed", artifact="done")
    b.start()
    for node in pair:
        node.wait_for(connected=True, queued=0)
    assert [node.client.get_task(id).status for node in pair] == ["completed"] * 2


@pytest.mark.parametrize("name", ["{6f9619ff-8b86}", "a/b", "50%", "é ?#"])
def test_any_id_that_is_taken_in_a_body_works_in_a_path(pair, name):
    a, b = pair
    b.client.send("Hello", message_id=name, context_id=name, task_id=name)
    a.client.reply(a.take()[0], "Hi")
    quoted = urllib.parse.quote(name, safe="")
    assert b.call(f"/wait/{quoted}")[1]["reply_entry"]["text"] == "Hi"
    assert [each.text for each in b.client.history(context_id=name)] == ["Hello", "Hi"]
    assert b.client.cancel_task(name).status == b.client.get_task(name).status == "canceled"
    with open_stream(b, f"/tasks/{quoted}:subscribe") as events:
        assert b'"canceled"' in events.read()


def test_a_host_that_is_no_name_is_refused_in_words(pair):
    done = run_actp("peer", "--name", "C", "--ws-host", "a..b", env=pair[0].env)
    assert done.stderr.startswith("actp: cannot listen on a..b:"), done.stderr
