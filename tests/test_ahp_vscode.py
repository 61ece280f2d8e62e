"""VS Code's own AHP client and reducers against /ahp. `check` compares with a fresh snapshot."""

import json
import random

from support import agent_entry, counted, real_agents, wait_until
from support.ahp import Bare, VsCode, Window, said, tool_calls
from support.scripted_model import ScriptedModel


def update(kind, /, **fields):
    return "update " + json.dumps({"sessionUpdate": kind, **fields})


def text(words):
    return {"type": "text", "text": words}


def how_it_reconnected(vscode):
    replies = (m.get("result") or m.get("error") or {} for m in vscode.heard())
    return [how for reply in replies if (how := reply.get("type") or reply.get("code"))]


def test_text_tools_approve_deny_cancel_and_error(server):
    vscode = VsCode(server)
    assert [agent["provider"] for agent in vscode.request("root")["agents"]] == ["test"]
    assert vscode.default_directory == str(server.workspace)
    window = vscode.create()

    output = [{"type": "content", "content": text("a.txt")}]
    script = [
        update("agent_thought_chunk", content=text("hmm")),
        "stream 50",
        update("tool_call", toolCallId="ls", title="Preparing", kind="execute"),
        update("tool_call_update", toolCallId="ls", title="ls", rawInput={"command": "ls"}),
        update("tool_call_update", toolCallId="ls", status="in_progress", content=output),
        "gate output",
        update("tool_call_update", toolCallId="ls", status="completed"),
        update("plan", entries=[{"content": "Look", "status": "completed"}]),
        "diff a.txt",
        update("agent_message_chunk", content=text("\ud83d")),
        update("agent_message_chunk", content=text("\ude00")),
    ]
    turn = window.send("\n".join(script))
    window.until(lambda c: any("content" in t for t in tool_calls(c["activeTurn"])))
    window.check()
    server.open_gate("output")
    done = window.ended(turn)
    assert (done["state"], said(done), said(done, "reasoning")) == (
        "complete",
        counted(50) + "😀",
        "hmm",
    )
    assert said(done, "systemNotification") == "[x] Look"
    listed, unfinished = tool_calls(done)
    assert listed["success"] and listed["content"] == [text("a.txt")]
    assert json.loads(listed["toolInput"]) == {"command": "ls"}
    assert (unfinished["status"], unfinished["reason"]) == ("cancelled", "skipped")
    window.check()

    for approved, words, status in (True, "allow", "completed"), (False, "reject", "cancelled"):
        turn = window.send("permission Edit a.txt")
        assert window.question()[1]["confirmationTitle"] == "Edit a.txt"
        window.check()
        window.answer(approved)
        done = window.ended(turn)
        assert (said(done), tool_calls(done)[0]["status"]) == (f"permission: {words}", status)
        window.check()

    turn = window.send("echo one\npermission")
    window.question()
    window.cancel(turn)
    after = window.send("echo at once")
    assert window.ended(turn)["state"] == "cancelled"
    assert said(window.ended(after)) == "at once"
    window.check()

    for prompt, words in ("fail -32603 no luck", "no luck"), ("exit 7", "exited with code 7"):
        failed = window.ask(prompt)
        assert failed["state"] == "error"
        assert words in failed["responseParts"][-1]["error"]["message"]
        window.check()

    image = {
        "type": "embeddedResource",
        "label": "image",
        "data": "AAAA",
        "contentType": "image/png",
    }
    revived = window.ask("blocks", attachments=[image])
    assert json.loads(said(revived))[1] == {
        "type": "image",
        "data": "AAAA",
        "mimeType": "image/png",
    }
    assert revived["message"]["attachments"] == [image]
    window.check()

    [entry] = vscode.request("list")
    assert entry["session"] == window.session
    vscode.request("dispose", session=window.session)
    assert vscode.request("list") == server.http("/api/v1/sessions").json()["sessions"] == []
    wait_until(lambda: window.look(window.session)["state"]["chats"] == [])
    assert server.token not in server.log() + json.dumps(server.audit())


def random_step(chance):
    """One line of a prompt. Ids repeat, and statuses come in any order."""
    call = {"toolCallId": chance.choice("abc")}
    fields = {
        "status": chance.choice(["pending", "in_progress", "completed", "failed", "odd"]),
        "title": chance.choice(["Read", "Run", ""]),
        "rawInput": {"n": chance.randrange(3)},
        "content": [{"type": "content", "content": text(chance.choice("xy"))}],
    }
    call |= {name: fields[name] for name in chance.sample(sorted(fields), chance.randrange(4))}
    kinds = "allow_once", "reject_once", "allow_always"
    options = [{"optionId": kind, "name": kind, "kind": kind} for kind in kinds]
    chunk = chance.choice(["agent_message_chunk", "agent_thought_chunk"])
    return chance.choice(
        [
            update("tool_call", **call),
            update("tool_call_update", **call),
            "subagent " + update("tool_call", **call),
            update(chunk, content=text("words ")),
            update(chunk, content={"type": "image", "data": "AAAA"}),
            update("notice", title="Note"),
            "call session/request_permission " + json.dumps({"toolCall": call, "options": options}),
        ]
    )


def test_the_reducers_agree_on_any_order_of_updates(server):
    window, chance = VsCode(server).create(), random.Random(1)
    for _ in range(8):
        steps = [random_step(chance) for _ in range(25)]
        turn = window.send("\n".join(steps))
        for _ in range(sum(step.startswith("call") for step in steps)):
            window.question()
            window.check()
            window.answer(chance.random() < 0.5)
        assert window.ended(turn)["state"] == "complete"
        window.check()


def test_a_question_that_outlives_its_turn_can_be_answered(server):
    window = VsCode(server).create()
    options = [{"optionId": "yes", "name": "Yes", "kind": "allow_once"}]
    params = {"sessionId": "$SESSION", "toolCall": {"toolCallId": "late"}, "options": options}
    request = {"jsonrpc": "2.0", "id": 99, "method": "session/request_permission", "params": params}
    window.ask("raw " + json.dumps(json.dumps(request) + "\n"))
    window.answer(True)
    [answer] = wait_until(lambda: server.agent_received(None))
    assert answer["result"]["outcome"] == {"outcome": "selected", "optionId": "yes"}


def test_reconnects_in_mid_turn(server):
    network = server.proxy()
    vscode = VsCode(server, via=network)
    window = vscode.create()

    turn = window.send(
        "echo one\ngate a\necho two\ngate b\nflood 20000\nbig 2000000\necho three\n"
        "gate c\npermission"
    )
    window.wait_for_text("one")
    for gate, last_words in ("a", "two"), ("b", "three"):
        # The server writes into the void, so the client must be sent it all again.
        network.drop("down")
        server.open_gate(gate)
        wait_until(lambda: last_words in server_has_shown(server, window))  # noqa: B023
        network.cut()
        network.restore()
        window.wait_for_text(last_words)
        window.check()
    assert how_it_reconnected(vscode) == ["replay", "snapshot"]

    server.kill()
    server.open_gate("c")
    server.start()
    window.question()
    window.check()
    server.restart()
    window.answer(True)
    assert (
        said(window.ended(turn)) == f"onetwo{counted(20000)}{'x' * 2000000}threepermission: allow"
    )
    window.check()
    assert how_it_reconnected(vscode)[2:] == [-32008, -32008]
    assert len(server.agent_received("session/prompt")) == 1


def server_has_shown(server, window):
    with Bare(server) as other:
        other.initialize()
        return said(other.snapshot(window.chat)["activeTurn"])


def test_a_turn_whose_echo_is_lost_runs_once(server):
    network = server.proxy()
    window = VsCode(server, via=network).create()
    for number, lost in enumerate(("up", "down"), 1):
        network.drop(lost)
        turn = window.send(f"echo {lost}")
        if lost == "down":
            wait_until(lambda: len(server.agent_received("session/prompt")) == 2)
            server.kill()
            server.start()
        network.cut()
        network.restore()
        assert said(window.ended(turn)) == lost
        assert len(server.agent_received("session/prompt")) == number
        window.check()


def test_credentials_on_demand(make_server):
    server = make_server(agents=[agent_entry(credentials=["MY_KEY"])])
    vscode = VsCode(server)
    [resource] = vscode.request("root")["agents"][0]["protectedResources"]
    refusal = vscode.node.start("create", provider="test", folders=[]).error()
    assert (refusal["code"], refusal["data"]) == (-32007, {"resources": [resource]})

    vscode.request("authenticate", resource=resource["resource"], token="first-secret")
    window = vscode.create()
    assert json.loads(said(window.ask("shell echo $MY_KEY | rev")))["output"] == "terces-tsrif\n"
    vscode.request("authenticate", resource=resource["resource"], token="second-secret")
    server.stop()
    server.start()
    assert json.loads(said(window.ask("shell echo $MY_KEY | rev")))["output"] == "terces-dnoces\n"
    files = (path for path in server.root.rglob("*") if path.is_file())
    assert not [path for path in files if b"-secret" in path.read_bytes()]


def test_claude_code_shared_with_an_acp_client(make_server):
    with ScriptedModel() as model:
        server = make_server(start=False)
        server.configure(agents=[real_agents.claude(server.home.parent, model.url)])
        editor = server.start().connect("claude")
        session = editor.new_session()
        assert editor.ask(session, "do:echo from the editor") == "from the editor"

        vscode = VsCode(server)
        [entry] = vscode.request("list")
        assert entry["session"].startswith("claude:/")
        window = Window(vscode, entry["session"])
        [first] = window.until(lambda chat: chat["turns"])
        assert (first["message"]["text"], said(first)) == (
            "do:echo from the editor",
            "from the editor",
        )

        file = server.workspace / "hello.txt"
        turn = window.send(f"do:write {file} hello")
        question = editor.question()
        assert str(file) in window.question()[1]["toolInput"]
        window.answer(True)
        [call] = tool_calls(window.ended(turn))
        assert call["success"] and call["selectedOption"]["id"] == "allow-once"
        assert file.read_text().strip() == "hello"
        assert editor.received("$/cancel_request")[0]["params"] == {"requestId": question["id"]}
        window.check()

        # That approval held for one call. The editor refuses the next, and VS Code sees it.
        theirs = editor.prompt(session, f"do:write {file}.2 again")
        turn, _ = window.question()
        editor.choose(editor.question(), "reject_once")
        theirs.result()
        assert tool_calls(window.ended(turn))[0]["reason"] == "denied"
        assert f"write {file} hello" in editor.ask(session, "do:recall")
        window.until(lambda chat: len(chat["turns"]) == 4)
        window.check()
