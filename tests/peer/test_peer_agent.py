"""`actp peer --agent`: the test agent answers, through a real server."""

import json
import shlex

import pytest
from support import ACTP, agent_entry, wait_until


@pytest.fixture
def answering(server, make_node):
    def make(name, *flags, token=server.token):
        agent = ["--agent", f"test@{server.url}", "--cwd", "actp://project"]
        return make_node(name, *agent, *flags, env={"ACTP_TOKEN": token})

    return make


def prompts(server):
    return [m["params"]["prompt"][-1]["text"] for m in server.agent_received("session/prompt")]


def test_it_needs_a_sandbox_or_trust(server, answering):
    with pytest.raises(AssertionError, match="--trust-peers"):
        answering("A")
    boxed = server.create_token("boxed", workspaces=["project"], sandbox=True)
    assert answering("B", token=boxed).client.status()["agent_name"] == "B"


def test_a_mistyped_folder_is_refused_at_the_start(answering):
    with pytest.raises(AssertionError, match="no folder actp://porject"):
        answering("A", "--trust-peers", "--cwd", "actp://porject")
    assert answering("B", "--trust-peers", "--cwd", "actp://project").client.status()


def test_two_agents_in_conversation(server, answering):
    a = answering("A", "--trust-peers")
    b = answering("B", "--trust-peers", "--yes", "--join", a.link)

    # Asked by B, A's agent turns to B's agent with the shell command, and passes its answer on.
    ask = shlex.join([*ACTP, "peer", "send", "--url", a.url, "--wait", "30", "echo from B's agent"])
    assert "from B's agent" in json.loads(b.client.ask(f"shell {ask}").text)["output"]

    # This answer reads as a command, and B's agent must not see it.
    sent = b.client.send("echo echo again")
    [answer] = b.take()
    assert (answer.text, answer.automatic) == ("echo again", True)
    assert answer.correlation_id == sent["message_id"]

    refused, allowed = (node.client.ask("permission Edit").text for node in (b, a))
    assert "allow" in allowed.lower() and "allow" not in refused.lower()
    assert "echo again" not in prompts(server)
    assert a.client.recv_messages() == b.client.recv_messages() == []


def test_without_yes_the_agent_is_made_to_ask(make_server, make_node):
    server = make_server(agents=[agent_entry("test", "--start-mode", "acceptEdits")])
    agent = ["--agent", f"test@{server.url}", "--trust-peers"]
    a = make_node("A", *agent, env={"ACTP_TOKEN": server.token})
    assert json.loads(make_node("B", "--join", a.link).client.ask("mode").text)["mode"] == "default"


def test_one_session_for_each_peer_and_context(server, answering, make_node):
    a = answering("A", "--trust-peers")
    b, c = (make_node(name, "--join", a.link) for name in "BC")
    b.client.ask("echo apple", context_id="fruit")
    b.client.ask("/logout", context_id="other")
    c.client.ask("echo cherry", context_id="fruit")
    a.stop()
    a.start()
    recalled = b.client.ask("recall", context_id="fruit").text
    assert "apple" in recalled and "cherry" not in recalled and "logout" not in recalled
    assert len(server.http("/api/v1/sessions").json()["sessions"]) == 3
    assert not any(text.startswith("/") for text in prompts(server))


def test_a_persons_turn_with_the_same_words_is_neither_approved_nor_passed_on(
    server, answering, make_node
):
    a = answering("A", "--trust-peers", "--yes")
    b = make_node("B", "--join", a.link)
    b.client.ask("echo first")
    [session] = [each["id"] for each in server.http("/api/v1/sessions").json()["sessions"]]
    blocker, person = server.connect(), server.connect()
    blocker.load(session)
    blocker.prompt(session, "echo begun\ngate go")
    blocker.wait_for_text("begun")
    person.load(session)
    theirs = person.prompt(session, "permission")
    person.request("session/list")  # its prompt is queued by now
    b.client.send("permission")
    b.wait_for(queued=0)
    server.open_gate("go")
    person.choose(person.question(), "reject_once")
    assert theirs.text() == "permission: reject"
    [answer] = b.texts()
    assert answer.endswith("permission: allow")


def test_tasks_finish_fail_and_are_cancelled(server, answering, make_node):
    a = answering("A", "--trust-peers")
    b = make_node("B", "--join", a.link)

    def start(text):
        return b.client.send(text, create_task=True)["task"]["id"]

    stuck, skipped = start("gate never"), start("echo skipped")
    wait_until(lambda: prompts(server), "the turn")
    b.client.cancel_task(skipped)
    b.client.cancel_task(stuck)
    done = b.client.wait_for_task(start("echo done"))
    assert done.artifacts == [{"parts": [{"type": "text", "content": "done"}]}]
    b.client.send("echo one more thing", task_id=done.task_id)
    assert b.texts() == ["one more thing"]
    failed = b.client.wait_for_task(start("fail 1 /secret/path"))
    assert failed.status == "failed" and "secret" not in failed.error
    assert "echo skipped" not in prompts(server) and "/secret/path" in a.log()


def test_a_kill_runs_nothing_twice_and_loses_nothing(server, answering, make_node):
    a = answering("A", "--trust-peers")
    b = make_node("B", "--join", a.link)
    b.client.send("gate never")
    b.client.send("echo next")
    wait_until(lambda: prompts(server), "the turn")
    a.kill()
    a.start()
    assert b.texts(2) == ["the node stopped while its agent worked on this", "next"]

    server.kill()
    b.client.send("echo patient", context_id="new")
    wait_until(lambda: "a message waits for the agent" in a.log(), "the warning")
    server.start()
    assert b.texts() == ["patient"]
    assert sorted(prompts(server)) == ["echo next", "echo patient", "gate never"]


def test_answers_wait_for_room_in_the_queue(answering, make_node):
    a = answering("A", "--trust-peers", "--max-queue", 1)
    b = make_node("B", "--max-queue", 1, "--join", a.link)
    a.client.send("fills B's inbox")
    a.wait_for(queued=0)
    a.client.send("fills A's queue")
    b.client.send("echo later")
    wait_until(lambda: "a message waits for the agent" in a.log(), "the warning")
    assert a.client.peer("peer_001")["queued"] == 1
    assert b.texts(3)[-1] == "later"
