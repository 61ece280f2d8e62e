"""/ahp with a bare client: the handshake, bad input, and what a token may see and do."""

import json
from contextlib import ExitStack

import pytest
from ruamel.yaml import YAML
from support import agent_entry, wait_until
from support.ahp import ROOT, Bare, chat_of, said, tool_calls, turn_started
from support.chat_socket import visit_chat
from support.server import write_yaml
from support.web import open_socket
from websockets.exceptions import InvalidStatus

from actp.doors.ahp.client import MAX_VIEWS
from actp.doors.ahp.connection import MAX_REMEMBERED
from actp.doors.viewers import SPARE_SOCKETS
from actp.system import placeholders

ALWAYS = {"optionId": "always", "name": "Always", "kind": "allow_always"}
CHAT = {"subprotocols": ["actp.chat"]}
ONCE = {"optionId": "once", "name": "Once", "kind": "allow_once"}


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(server, token=None, **params):
            client = stack.enter_context(Bare(server, token))
            client.initialize(**{"initialSubscriptions": [ROOT]} | params)
            return client

        yield connect


def ask_permission(client, chat, *options):
    """Start a turn that asks, and return the action that would approve."""
    params = {"toolCall": {"toolCallId": "c", "title": "Run"}, "options": options}
    start, prompt = len(client.heard), f"call session/request_permission {json.dumps(params)}"
    client.dispatch(chat, turn_started(prompt))
    ready = client.wait_for_action("chat/toolCallReady", start)["action"]
    approval = {"type": "chat/toolCallConfirmed", "approved": True, "confirmed": "user-action"}
    return approval | {"turnId": ready["turnId"], "toolCallId": "c"}


def test_the_handshake_and_bad_requests(server):
    assert server.http("/ahp", token=None).status == 401
    assert server.http("/ahp?tkn=wrong-guess", token=None).status == 401
    assert server.http(f"/ahp?tkn={server.token}", token=None).status == 426
    with Bare(server) as old:
        error = old.error("initialize", protocolVersions=["0.5.2", "2.0.0"], clientId="old")
        assert (error["code"], error["data"]) == (-32005, {"supportedVersions": ["1.0.0", "0.9.0"]})
        wait_until(lambda: not old.read())
    with Bare(server) as client:
        assert client.request("ping") is None
        assert client.error("listSessions")["code"] == -32600
        unknown = {"clientId": "who", "lastSeenServerSeq": 0, "subscriptions": []}
        assert client.error("reconnect", **unknown)["code"] == -32008
        offered = ["0.9.0", "1.10.0", "1.2.0", "2.0.0"]
        assert client.initialize(protocolVersions=offered)["protocolVersion"] == "1.10.0"
        client.write(b"{nonsense")
        assert client.wait_for(lambda m: m["id"] is None)["error"]["code"] == -32700
        client.send("noSuchNotification")
        new = "ahp-session:/new"
        for code, method, channel, params in [
            (-32601, "createTerminal", ROOT, {}),
            (-32602, "subscribe", 7, {}),
            (-32001, "subscribe", "ahp-chat://default/é", {}),
            (-32001, "disposeSession", new, {}),
            (-32602, "createSession", "no-uri", {}),
            (-32602, "createSession", "a:/" + "x" * 300, {}),
            (-32002, "createSession", new, {"provider": "nobody"}),
            (-32602, "createSession", new, {"workingDirectories": ["https://example.com/"]}),
            (-32602, "createSession", new, {"workingDirectories": [server.root.as_uri()]}),
            (-32602, "resourceList", ROOT, {"uri": "file://" + "/a" * 500_000}),
            (-32602, "authenticate", ROOT, {"resource": "actp://credentials/PATH", "token": "x"}),
        ]:
            assert client.error(method, channel, **params)["code"] == code, (method, params)
        assert client.request("createSession", new) is None
        assert client.error("createSession", "test:/new")["code"] == -32003
    assert "wrong-guess" not in server.log()
    assert server.token not in server.log()


def test_only_the_sender_hears_a_rejection(server, connect):
    sender, other = connect(server), connect(server)
    session, chat = sender.create()
    other.snapshot(chat)
    sender.dispatch(chat, turn_started("gate go", "first"))
    answer = {"type": "chat/toolCallConfirmed", "turnId": "first", "toolCallId": "none"}
    for channel, action in [
        (chat, turn_started("echo too soon")),
        (chat, turn_started("echo again", "first")),
        (chat, {"type": "chat/turnStarted", "turnId": "bare"}),
        (chat, {"type": "chat/turnCancelled", "turnId": "other", "duration": 0}),
        (chat, {"type": "chat/delta", "turnId": "first", "partId": "p", "content": "forged"}),
        (chat, answer | {"approved": False, "reason": "denied"}),
        (chat, {"type": ["no"]}),
        (session, turn_started("echo wrong channel")),
        (ROOT, {"type": "root/configChanged", "config": {"autoApprove": True}}),
    ]:
        assert sender.dispatch(channel, action)["rejectionReason"], action
    server.open_gate("go")
    other.wait_for_action("chat/turnComplete")
    actions = [m["params"] for m in other.heard if m.get("method") == "action"]
    assert [a["action"]["type"] for a in actions] == ["chat/turnStarted", "chat/turnComplete"]
    assert len(server.agent_received("session/prompt")) == 1


def test_a_new_turn_does_not_overtake_the_cancel_before_it(server, connect):
    client = connect(server)
    _, chat = client.create()
    client.dispatch(chat, turn_started("stream 1000000", "0"))
    for number in range(5):
        client.wait_for_action("chat/delta", len(client.heard))
        cancel = {"type": "chat/turnCancelled", "turnId": str(number), "duration": 0}
        client.send("dispatchAction", chat, clientSeq=0, action=cancel)
        echo = client.dispatch(chat, turn_started("stream 1000000", str(number + 1)))
        assert "rejectionReason" not in echo
    assert [turn["state"] for turn in client.snapshot(chat)["turns"]] == ["cancelled"] * 5


def test_approval_is_a_person_s_and_never_widened(server, connect):
    client = connect(server)
    _, chat = client.create()
    approval = ask_permission(client, chat, ALWAYS, ONCE)
    for change in {"confirmed": "setting"}, {"editedToolInput": "x"}, {"selectedOptionId": "?"}:
        assert client.dispatch(chat, approval | change)["rejectionReason"]
    assert client.dispatch(chat, approval)["action"]["selectedOptionId"] == "once"
    assert client.dispatch(chat, approval)["rejectionReason"]
    client.wait_for_action("chat/turnComplete")

    approval = ask_permission(client, chat, ALWAYS)
    assert "selectedOptionId" in client.dispatch(chat, approval)["rejectionReason"]
    assert "rejectionReason" not in client.dispatch(chat, approval | {"selectedOptionId": "always"})
    answers = wait_until(lambda: (found := server.agent_received(None))[1:] and found)
    assert [answer["result"]["outcome"]["optionId"] for answer in answers] == ["once", "always"]


def test_an_input_that_is_nested_too_deeply_does_not_end_the_socket(server, connect):
    client = connect(server)
    _, chat = client.create()
    deep = '{"a":' * 600 + r'"\ud83d"' + "}" * 600
    params = f'{{"toolCall": {{"toolCallId": "c", "rawInput": {deep}}}, "options": []}}'
    client.dispatch(chat, turn_started(f"call session/request_permission {params}"))
    assert "too deeply" in client.wait_for_action("chat/toolCallReady")["action"]["toolInput"]


def test_a_token_sees_only_its_own(make_server, connect):
    server = make_server(start=False, agents=[agent_entry(), agent_entry("other")])
    side = server.folder("side")
    spaces = [*server.settings["workspaces"], {"name": "side", "path": str(side)}]
    server.configure(workspaces=spaces)
    (side / "src").mkdir()
    (side / "a b.txt").touch()
    (side / "out").symlink_to(server.workspace)
    token = server.create_token("guest", agents=["other"], workspaces=["side"])
    owner = connect(server.start())
    guest = connect(server, token)
    session, chat = owner.create(provider="other", workingDirectories=[side.as_uri()])

    assert [agent["provider"] for agent in guest.snapshot(ROOT)["agents"]] == ["other"]
    assert guest.request("listSessions") == {"items": []}
    absent = guest.error("subscribe", "ahp-session:/absent")
    assert json.dumps(guest.error("subscribe", session)) == json.dumps(absent).replace(
        "ahp-session:/absent", session
    )
    assert guest.error("subscribe", chat)["code"] == -32001
    assert guest.error("disposeSession", session)["code"] == -32001
    guest.send("dispatchAction", chat, clientSeq=99, action=turn_started("echo mine"))
    guest.request("createSession", session)  # not even its name is taken
    assert owner.snapshot(chat)["turns"] == server.agent_received("session/prompt") == []

    def names(folder):
        return [e["name"] for e in guest.request("resourceList", uri=folder.as_uri())["entries"]]

    placeholders.create({str(side / ".actpsetup"): None})
    assert names(server.root) == ["side"]
    assert names(side) == ["a b.txt", "out", "src"]
    assert guest.request("resourceResolve", uri=(side / "a b.txt").as_uri())["type"] == "file"
    for code, uri in (-32009, "out"), (-32009, "../host"), (-32008, "gone"), (-32602, "%00"):
        assert guest.error("resourceList", uri=f"{side.as_uri()}/{uri}")["code"] == code

    server.actp("token", "revoke", "guest", check=True)
    wait_until(lambda: not guest.read())
    assert guest.close_code == 1008


def test_a_token_that_is_widened_needs_no_new_socket(make_server, connect):
    server = make_server(agents=[agent_entry(), agent_entry("other")])
    client = connect(server, server.create_token("guest", agents=["other"]))
    tokens = server.home / "tokens.yaml"
    write_yaml(tokens, json.loads(json.dumps(YAML().load(tokens)).replace('"other"', '"test"')))
    assert client.wait_for_action("root/agentsChanged")["action"]["agents"][0]["provider"] == "test"
    client.create(provider="test")


def test_a_session_moves_between_doors(make_server, connect):
    server = make_server(agents=[agent_entry(spare=False)])
    client = connect(server)
    session, chat = client.create()
    assert said(client.ask(chat, "echo one")) == "one"
    [entry] = client.request("listSessions")["items"]
    editor, id = server.connect(), entry["_meta"]["actp/sessionId"]
    assert editor.load(id) == "one"
    turn = editor.prompt(id, "subagent permission From a subagent\nlater quiet between turns")
    start = len(client.heard)
    editor.choose(editor.question())
    turn.result()
    server.open_gate("quiet")
    wait_until(lambda: len(client.snapshot(chat)["turns"]) == 3)
    assert client.wait_for_action("chat/toolCallConfirmed", start)["action"]["approved"]
    _, second, third = (before := client.snapshot(chat))["turns"]
    assert (tool_calls(second)[0]["success"], said(third)) == (True, "between turns")

    theirs = editor.new_session()
    added = lambda m: m.get("method") == "root/sessionAdded" and theirs in json.dumps(m)  # noqa: E731
    uri = client.wait_for(added)["params"]["summary"]["resource"]
    server.http(f"/api/v1/agents/test/sessions/{theirs}", "DELETE")
    assert (
        client.wait_for(lambda m: m.get("method") == "root/sessionRemoved")["params"]["session"]
        == uri
    )

    editor.close()
    server.stop()
    reader = connect(server.start())
    after = reader.snapshot(chat)
    assert "ended its background work" in json.dumps(after["turns"][2]["responseParts"].pop())
    assert after == before
    assert server.status()["runs"] == []
    assert "echo one" in said(reader.ask(chat, "recall"))
    assert reader.snapshot(session)["title"] == "echo one"


def test_a_question_waits_for_the_next_window(make_server, connect):
    server = make_server(reopen_grace="1ms")
    token = server.create_token("small", max_links=1)
    with Bare(server, token) as first:
        first.initialize()
        session, chat = first.create()
        approval = ask_permission(first, chat, ONCE)
    wait_until(lambda: server.status()["links"][0]["state"] == "detached")
    second = connect(server, token)
    assert second.request("listSessions")["items"][0]["status"] == 24
    assert "rejectionReason" not in second.dispatch(chat, approval)
    assert len(server.status()["links"]) == 1

    second.snapshot(chat)
    wait_until(lambda: second.snapshot(chat)["turns"])
    second.dispatch(chat, turn_started("gate never"))
    assert second.request("disposeSession", session) is None
    assert server.agent_received("session/cancel")
    assert second.error("subscribe", chat)["code"] == -32001


def test_a_client_is_taken_over_and_in_the_end_forgotten(server, connect):
    older = connect(server, clientId="me")
    _, chat = older.create()
    gone = chat_of("ahp-session:/gone")
    again = {"clientId": "me", "lastSeenServerSeq": 0, "subscriptions": [ROOT, chat, gone]}
    with Bare(server, server.create_token("stranger")) as stranger:
        assert stranger.error("reconnect", **again)["code"] == -32008
    with Bare(server) as newer:
        result = newer.request("reconnect", **again)
        assert result == {"type": "replay", "actions": [], "missing": [gone]}
        wait_until(lambda: not older.read())
        assert said(newer.ask(chat, "echo here")) == "here"
    for _ in range(MAX_REMEMBERED):
        with Bare(server) as passing:
            passing.initialize()
    with Bare(server) as late:
        late.request("ping")
        assert late.error("reconnect", **again)["code"] == -32008


def test_credentials_belong_to_one_client(make_server, connect):
    agents = [agent_entry(credentials=["KEY"]), agent_entry("hosted", credentials=["HOST_KEY"])]
    locked = agent_entry("locked", "--needs-login", credentials=["HOST_KEY"])
    server = make_server(agents=[*agents, locked], env={"HOST_KEY": "the host's"})
    giver, key = connect(server), "actp://credentials/KEY"
    giver.create(provider="hosted")
    error = giver.error("createSession", "ahp-session:/a", provider="locked")
    assert (error["code"], error["data"]["resources"][0]["resource_name"]) == (-32007, "HOST_KEY")
    assert giver.error("authenticate", resource=key, token="a\0b")["code"] == -32602
    giver.request("authenticate", resource=key, token="mine")
    session, chat = giver.create()
    assert json.loads(said(giver.ask(chat, "env")))["KEY"] == "mine"
    assert giver.ask(chat, "fail -32000 Authentication required")["state"] == "error"
    giver.wait_for(lambda message: message.get("method") == "auth/required")

    other = connect(server)
    assert other.error("createSession", "ahp-session:/b")["code"] == -32007
    giver.ask(chat, "exit")
    assert "needs KEY" in other.dispatch(chat_of(session), turn_started("env"))["rejectionReason"]
    asked = other.wait_for(lambda message: message.get("method") == "auth/required")
    assert asked["params"]["resource"]["resource"] == key

    giver.request("authenticate", resource=key, token="")
    assert giver.error("createSession", "ahp-session:/c")["code"] == -32007
    giver.request("authenticate", resource=key, token="brief", expiresIn=1e-9)
    assert giver.error("createSession", "ahp-session:/c")["code"] == -32007


def test_what_a_client_keeps_for_itself(server, connect):
    client = connect(server, clientId="me")
    session, chat = client.create()
    draft = {"text": "half a thought", "origin": {"kind": "user"}}
    active = {"type": "session/activeClientSet", "activeClient": {"clientId": "me", "tools": []}}
    client.snapshot(session)
    client.dispatch(chat, {"type": "chat/draftChanged", "draft": draft})
    client.dispatch(session, {"type": "session/isReadChanged", "isRead": True})
    client.dispatch(session, active)
    assert client.dispatch(session, active)["rejectionReason"]
    assert client.snapshot(chat)["draft"] == draft
    state = client.snapshot(session)
    assert (state["status"], state["activeClients"]) == (33, [active["activeClient"]])
    assert client.request("listSessions")["items"][0]["status"] == 33


def test_a_client_that_does_not_read_holds_nobody_up(server, connect):
    stuck, reader = connect(server), connect(server)
    _, chat = stuck.create()
    reader.snapshot(chat)
    assert len(said(reader.ask(chat, "\n".join(["big 4000000"] * 5)))) == 20_000_000
    stuck.wait_for_action("chat/turnComplete")
    actions = [m["params"]["action"] for m in stuck.heard if m.get("method") == "action"]
    assert sum(len(a["content"]) for a in actions if a["type"] == "chat/delta") == 20_000_000


def test_a_link_that_is_handed_on_does_not_carry_a_credential(make_server, connect):
    server, key = make_server(agents=[agent_entry(credentials=["KEY"])]), "actp://credentials/KEY"
    second = connect(server)
    second.request("authenticate", resource=key, token="second")
    with Bare(server) as first:
        first.initialize()
        first.request("authenticate", resource=key, token="first")
        first.create()
    wait_until(lambda: server.status()["links"][0]["state"] == "detached")
    _, chat = second.create()
    assert json.loads(said(second.ask(chat, "env")))["KEY"] == "second"

    second.dispatch(chat, turn_started("gate never"))
    second.request("authenticate", resource=key, token="changed in a turn")
    assert json.loads(said(second.ask(second.create()[1], "env")))["KEY"] == "changed in a turn"


def test_an_agent_s_own_login_stands_in_for_its_credentials(make_server, connect):
    server = make_server(agents=[agent_entry(preset="codex", credentials=["KEY"])])
    client = connect(server)
    assert client.error("createSession", "ahp-session:/a")["code"] == -32007
    (server.folder("host/.codex") / "auth.json").write_text("{}")
    assert client.request("createSession", "ahp-session:/a") is None


def test_watching_starts_no_agent_and_keeps_none(make_server, connect):
    server = make_server(agents=[agent_entry(spare=False)])
    editor, client = server.connect(), connect(server)
    editor.new_session()
    chat = chat_of(client.request("listSessions")["items"][0]["resource"])
    client.snapshot(chat)
    wait_until(lambda: server.status()["sessions"][0]["watchers"] == 2)
    assert len(server.status()["runs"]) == 1
    editor.close()
    assert said(client.ask(chat, "echo still here")) == "still here"
    client.request("unsubscribe", chat)
    wait_until(lambda: not server.status()["runs"])


def test_a_lost_client_s_link_ends_once_its_turn_has(make_server):
    server = make_server(reopen_grace="1ms", agents=[agent_entry(spare=False)])
    with Bare(server) as client:
        client.initialize()
        client.dispatch(client.create()[1], turn_started("gate go"))
    server.restart()
    assert server.status()["sessions"][0]["state"] == "running"
    server.open_gate("go")
    wait_until(lambda: server.audit("link_ended") and not server.status()["runs"])


@pytest.mark.parametrize("name", ["AHP: mine", "chat page"])
def test_another_door_s_link_is_not_taken_for_its_name(server, connect, name):
    proxy = server.proxy()
    editor = server.connect("test", "--name", name, via=proxy)
    turn = editor.prompt(session := editor.new_session(), "gate go\necho kept")
    wait_until(lambda: server.agent_received("session/prompt"))
    proxy.refuse()
    wait_until(lambda: server.status()["links"][0]["state"] == "detached")
    connect(server).create()
    visit_chat(server, session)
    assert server.audit("link_resumed") == []
    server.open_gate("go")
    proxy.restore()
    assert turn.text() == "kept"


def test_a_token_has_only_so_many_sockets(server, connect):
    token = server.create_token("few", max_links=1)
    first, *_ = [connect(server, token) for _ in range(1 + SPARE_SOCKETS)]
    with pytest.raises(InvalidStatus, match="429"):
        open_socket(server, "/ahp", token)

    def page_hears():
        with open_socket(server, "/chat/socket", token, **CHAT) as page:
            return json.loads(page.recv())

    assert "max_links" in page_hears()["ended"]["message"]
    assert connect(server).request("listSessions") == {"items": []}
    first.__exit__()
    wait_until(lambda: "sessions" in page_hears())


def test_the_list_follows_a_session_that_no_client_has_open(server, connect):
    client, editor = connect(server), server.connect()

    def hears(method, start, **changes):
        def matches(message):
            seen = message.get("params", {}).get("changes", {})
            return message.get("method") == method and changes.items() <= seen.items()

        client.wait_for(matches, start)
        return len(client.heard)

    session = editor.new_session()
    start = hears("root/sessionAdded", 0)
    editor.prompt(session, "gate go")
    start = hears("root/sessionSummaryChanged", start, status=8)
    server.open_gate("go")
    start = hears("root/sessionSummaryChanged", start, status=1)
    assert server.http(f"/api/v1/agents/test/sessions/{session}", "DELETE").status == 200
    hears("root/sessionRemoved", start)


def test_a_session_asked_for_twice_is_made_once(server, connect):
    clients = [connect(server), connect(server)]
    for client in clients:
        client.send("createSession", "ahp-session:/once", "new")
    replies = [client.wait_for(lambda m: m.get("id") == "new") for client in clients]
    assert [reply["error"]["code"] for reply in replies if "error" in reply] == [-32003]
    assert len(server.status()["sessions"]) == 1


def test_a_turn_is_cancelled_while_its_agent_hangs_at_the_start(make_server, connect):
    server = make_server(agents=[agent_entry(spare=False)])
    client = connect(server)
    _, chat = client.create()
    client.ask(chat, "exit")
    wait_until(lambda: not server.status()["runs"])
    server.configure(agents=[{"id": "test", "command": "sleep", "args": ["600"], "spare": False}])
    server.http("/api/v1/info")  # which takes up the settings
    client.send("dispatchAction", chat, clientSeq=0, action=turn_started("echo never", "held"))
    wait_until(lambda: server.status()["runs"])
    client.dispatch(chat, {"type": "chat/turnCancelled", "turnId": "held", "duration": 0})
    refused = client.wait_for(lambda m: m.get("params", {}).get("origin", {}).get("clientSeq") == 0)
    assert "cancelled before it began" in refused["params"]["rejectionReason"]


def test_a_folder_s_name_may_have_any_space_in_it(server, connect):
    client, folder = connect(server), server.workspace / "新しい\u3000フォルダー\xa0"
    folder.mkdir()
    assert client.request("resourceList", uri=folder.as_uri()) == {"entries": []}
    session, _ = client.create(workingDirectories=[folder.as_uri()])
    assert client.snapshot(session)["workingDirectories"] == [folder.as_uri()]
    assert client.error("resourceList", uri=f"{folder.as_uri()}/\ud83d")["code"] == -32602


def test_answers_wait_for_a_client_that_does_not_read(server, connect):
    stuck = connect(server)
    _, chat = stuck.create()
    stuck.ask(chat, "big 4000000")
    subscribe = {"id": "again", "method": "subscribe", "params": {"channel": chat}}
    last = {"channel": chat, "clientSeq": 0, "action": turn_started("echo last")}
    messages = [*[subscribe] * 30, {"method": "dispatchAction", "params": last}]
    stuck.write(*(json.dumps({"jsonrpc": "2.0"} | each).encode() for each in messages))
    other = connect(server)
    other.ask(other.create()[1], "echo meanwhile")
    assert len(server.agent_received("session/prompt")) == 2, "120 MB were queued for it"
    stuck.wait_for_action("chat/turnStarted", len(stuck.heard))
    assert sum(message.get("id") == "again" for message in stuck.heard) == 30


def test_one_client_follows_only_so_many_sessions(server, connect):
    client = connect(server)
    id = client.create()[0].partition(":")[2]
    replies = [client.reply("subscribe", f"spelling{n}:{id}") for n in range(MAX_VIEWS)]
    assert ["result" in reply for reply in replies] == [True] * (MAX_VIEWS - 1) + [False]
