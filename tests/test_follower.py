"""Whose turn it is, in orders of messages that real processes produce only by chance."""

import json

import pytest

from actp.acp.client import Client, RequestFailed
from actp.acp.follower import Follower


def receive(follower, method, id=None, **params):
    message = {"method": method, "params": {"sessionId": "s"} | params}
    if id is not None:
        message["id"] = id
    return follower.receive(json.dumps(message).encode())


def start_turn(follower, label):
    receive(follower, "_actp/turn", state="started", label=label)


def ask(follower, id, session="s"):
    [asked] = receive(follower, "session/request_permission", id, sessionId=session)
    return asked.question


def sent(follower):
    return [json.loads(line).get("method") for line in follower.client.take_output().splitlines()]


def test_a_question_of_a_turn_whose_start_was_pruned_is_not_ours():
    follower = Follower("s")
    follower.prompt([])
    assert not follower.owns(ask(follower, 1))


def test_a_subagent_stays_with_the_turn_that_started_it():
    follower = Follower("s")
    start_turn(follower, "theirs")
    started = {"sessionUpdate": "subagent_update", "sessionId": "child"}
    receive(follower, "session/update", update=started)
    start_turn(follower, follower.prompt([]).label)
    assert not follower.owns(ask(follower, 1, "child"))
    assert follower.owns(ask(follower, 2))


@pytest.mark.parametrize("refuses", [True, False])
def test_in_a_refusals_turn_we_answer_for_an_earlier_turns_subagent(refuses):
    follower = Follower("s")
    call = follower.client.initialize("test", {})
    result = {"protocolVersion": 1, "_meta": {"actp/refuses": refuses}}
    follower.receive(json.dumps({"id": call.id, "result": result}).encode())
    start_turn(follower, "theirs")
    started = {"sessionUpdate": "subagent_update", "sessionId": "child"}
    receive(follower, "session/update", update=started)
    assert not follower.must_answer(ask(follower, 1, "child"))
    start_turn(follower, follower.prompt([]).label)
    assert follower.must_answer(ask(follower, 2, "child")) is refuses


def test_another_client_can_get_ahead_in_a_session_that_we_started():
    follower = Follower()
    opening = follower.open(None, "/")
    follower.receive(json.dumps({"id": opening.id, "result": {"sessionId": "s"}}).encode())
    follower.prompt([])
    start_turn(follower, "")
    assert not follower.owns(ask(follower, 1))


def test_a_prompt_that_begins_while_it_is_being_withdrawn_is_cancelled():
    follower = Follower("s")
    start_turn(follower, "theirs")
    theirs = ask(follower, 1)
    prompt = follower.prompt([])
    follower.cancel_prompt(prompt)
    assert sent(follower) == ["session/prompt", "$/cancel_request"]
    start_turn(follower, prompt.label)
    assert sent(follower) == ["session/cancel"]
    assert follower.questions == [theirs]


def test_a_reply_to_an_earlier_client_finishes_no_call_of_ours():
    earlier = Client().request("session/prompt", {}, "label")
    client = Client()
    ours = client.request("session/prompt", {}, "label")
    stale = client.receive(json.dumps({"id": earlier.id, "result": {}}).encode())
    assert (stale.label, ours.done) == ("label", False)
    client.fail_calls("the link has ended")
    with pytest.raises(RequestFailed, match="has ended"):
        ours.result()
