"""Folding notifications into turns."""

import base64

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from actp.acp.conversation import _HANDLERS, Conversation
from actp.acp.diffs import Diff
from actp.acp.parts import Notice, Plan, PlanEntry
from actp.acp.settings import Command, Usage
from actp.client.screen import Screen
from actp.client.text import one_line, plain


def update(kind, /, session="s", **fields):
    params = {"sessionId": session, "update": {"sessionUpdate": kind, **fields}}
    return {"method": "session/update", "params": params}


def say(text, who="agent_message", **fields):
    return update(f"{who}_chunk", content={"type": "text", "text": text}, **fields)


def user(text, **fields):
    return say(text, "user_message", **fields)


def mark(state, **fields):
    return {"method": "_actp/turn", "params": {"sessionId": "s", "state": state, **fields}}


def fold(*messages):
    conversation = Conversation()
    return conversation, [change for m in messages for change in conversation.feed(m)]


def test_a_marked_turn_reports_each_change():
    conversation, changes = fold(
        mark("started", time=1, client="zed"),
        user("hi"),
        say("hm", "agent_thought"),
        say("a"),
        say("b"),
        update("session_info_update", title="Greeting"),
        update("current_mode_update", currentModeId="plan"),
        update("usage_update", used=1),
        mark("ended", time=2, stopReason="end_turn"),
    )
    assert [(change.kind, change.index, change.text) for change in changes] == [
        ("started", -1, ""),
        ("prompt", -1, "hi"),
        ("added", 0, "hm"),
        ("added", 1, "a"),
        ("updated", 1, "b"),
        ("title", -1, "Greeting"),
        ("mode", -1, "plan"),
        ("usage", -1, ""),
        ("ended", -1, ""),
    ]
    [turn] = conversation.turns
    assert (turn.prompt_text, turn.answer, turn.client) == ("hi", "ab", "zed")
    assert (turn.started_at, turn.ended_at, turn.stop_reason) == (1, 2, "end_turn")
    assert (conversation.title, conversation.mode, conversation.running) == (
        "Greeting",
        "plan",
        False,
    )


def test_a_history_without_marks_splits_at_prompts_and_can_go_on_with_them():
    conversation, _ = fold(
        *(user("one "), user("more"), say("1")),
        *(user("unanswered", messageId="a"), user("two", messageId="b"), say("2")),
        *(mark("started"), user("three"), say("3"), user("steer")),
    )
    assert [(turn.prompt_text, turn.answer, turn.state) for turn in conversation.turns] == [
        ("one more", "1", "ended"),
        ("unanswered", "", "ended"),
        ("two", "2", "ended"),
        ("three", "3", "running"),
    ]
    assert conversation.turns[-1].parts[-1].role == "user"


def test_a_transcript_that_lacks_its_beginning_keeps_what_there_is():
    conversation, _ = fold(
        update("notice", severity="warning", title="cut"),
        say("tail"),
        mark("ended", error={"code": -32603, "message": "agent exited"}),
        say("late"),
    )
    first, second = conversation.turns
    assert first.parts[0] == Notice("warning", "cut")
    assert (first.answer, first.error, first.error_code) == ("tail", "agent exited", -32603)
    assert (second.answer, second.prompt, conversation.running) == ("late", [], False)


def test_tool_calls_are_patched_in_place_but_a_reused_id_is_a_new_call():
    diff = {"type": "diff", "path": "/a", "oldText": None, "newText": "x"}
    conversation, changes = fold(
        mark("started"),
        update("tool_call", toolCallId="0", title="Preparing", kind="edit"),
        update("tool_call_update", toolCallId="0", title="Write a", kind=None, content=[diff]),
        mark("ended"),
        mark("started"),
        update("tool_call_update", toolCallId="0", status="completed"),
        update("tool_call", toolCallId="0", title="Again"),
    )
    [first], [second] = (turn.parts for turn in conversation.turns)
    assert (first.title, first.kind, first.status) == ("Write a", "edit", "completed")
    assert first.diffs == [Diff("/a", None, "x")]
    assert (changes[-2].kind, changes[-2].turn.index) == ("updated", 0)
    assert (second.title, second.status) == ("Again", "pending")


def test_a_plan_replaces_the_last_and_can_be_removed():
    conversation, _ = fold(
        update("plan", entries=[{"content": "a", "status": "pending"}]),
        update("plan", entries=[{"content": "a", "status": "completed"}]),
        update("plan_update", plan={"type": "markdown", "planId": "p", "content": "# Plan"}),
    )
    steps, document = conversation.turns[0].parts
    assert (steps, document.markdown) == (Plan("", [PlanEntry("a", "completed")]), "# Plan")
    conversation.feed(update("plan_removed", planId="p"))
    assert document == Plan("p")


def test_a_subagents_words_stay_out_of_the_answer():
    conversation, changes = fold(
        update("subagent_update", sessionId="child", title="Search"),
        say("theirs", session="child"),
        say("ours"),
    )
    assert conversation.turns[0].answer == "ours"
    assert conversation.subagents["child"].turns[0].answer == "theirs"
    assert [c.subagent for c in changes if c.text] == ["child", None]


def test_v2_turns_follow_state_updates():
    running = update("state_update", state="running")
    idle = update("state_update", state="idle", stopReason="refusal")
    conversation, _ = fold(running, say("a"), running, idle, idle, running)
    assert [(t.state, t.stop_reason) for t in conversation.turns] == [
        ("ended", "refusal"),
        ("running", ""),
    ]


def whole(kind, message_id, *texts):
    content = [{"type": "text", "text": text} for text in texts]
    return update(kind, messageId=message_id, content=content)


def test_v2_whole_messages_add_repeat_extend_and_replace():
    conversation, changes = fold(
        mark("started", time=1),
        whole("user_message", "u", "hi"),
        update("state_update", state="running"),
        whole("user_message", "u", "hi"),
        whole("agent_thought", "t", "hm"),
        say("a", messageId="m"),
        whole("agent_message", "m", "a"),
        whole("agent_message", "m", "a", "b"),
        update("agent_message", messageId="m"),
        whole("agent_message", "n", "wrong"),
        whole("agent_message", "n", "right"),
        update("state_update", state="idle", stopReason="error", error={"message": "no credit"}),
        mark("ended", time=2, stopReason="error"),
    )
    [turn] = conversation.turns
    assert (turn.prompt_text, turn.answer, turn.parts[0].text) == ("hi", "abright", "hm")
    assert (turn.error, turn.ended_at) == ("no credit", 2)
    assert [(change.kind, change.text) for change in changes if change.text] == [
        ("prompt", "hi"),
        ("added", "hm"),
        ("added", "a"),
        ("updated", "b"),
        ("added", "wrong"),
        ("replaced", "right"),
    ]


def test_v2_terminals_belong_to_their_tool_call_or_get_one():
    def output(terminal_id, data):
        encoded = base64.b64encode(data).decode()
        return update("terminal_output_chunk", terminalId=terminal_id, data=encoded)

    conversation, _ = fold(
        mark("started"),
        output("a", b"\x1b[31mcaf\xc3"),
        update(
            "tool_call_update", toolCallId="1", content=[{"type": "terminal", "terminalId": "a"}]
        ),
        output("a", b"\xa9\r\n"),
        output("b", b"dropped"),
        update("terminal_update", terminalId="b", command="make", output={"data": "b2s="}),
        update("terminal_update", terminalId="b", exitStatus={"exitCode": 2}),
        mark("ended"),
    )
    named, alone = conversation.turns[0].parts
    assert named.text == "café\n"
    assert (alone.title, alone.text, alone.status) == ("make", "ok", "failed")


def test_commands_usage_and_models_are_followed():
    group = {"groupId": "g", "options": [{"value": "small"}, {"value": "large"}]}
    model = {"configId": "m", "category": "model", "currentValue": "large", "options": [group]}
    command = {"name": "review", "description": "Look", "input": {"hint": "what"}}
    conversation, changes = fold(
        update("available_commands_update", availableCommands=[command]),
        update("usage_update", used=1, size=9, cost={"amount": 0.5, "currency": "USD"}),
        update("usage_update", used=2),
        update("config_option_update", configOptions=[model]),
    )
    settings = conversation.settings
    assert settings.commands == [Command("review", "Look", "what")]
    assert settings.usage == Usage(2, 9, 0.5, "USD")
    assert (settings.model.current, settings.model.config_id) == ("large", "m")
    assert [choice.id for choice in settings.model.choices] == ["small", "large"]
    assert [change.kind for change in changes] == ["commands", "usage", "usage", "model"]
    assert conversation.turns == []


def test_a_character_cut_between_chunks_is_joined():
    conversation, _ = fold(say("\ud83d"), say("\ude00 \ud83d"))
    assert conversation.turns[0].answer == "😀 \ufffd"


def test_plain_keeps_text_and_drops_controls():
    assert plain("é\t日本\r\n\x1b[2J\x9b\x07\u202e\ud800") == "é\t日本\n[2J\ufffd"
    assert one_line("a\n  1. Yes") == "a 1. Yes"


KEYS = "content toolCallId title status entries plan planId type text sessionId state error code "
KEYS += "time messageId rawInput rawOutput locations configOptions category stopReason "
KEYS += "terminalId data output exitStatus command currentValue options availableCommands cost used"
WORDS = st.sampled_from(["text", "diff", "s", "started", "ended", "idle", "failed", "\x1b[2J", ""])
FIELDS = st.sampled_from(KEYS.split())
JUNK = st.recursive(
    st.none() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=4),
    max_leaves=6,
)
BODIES = st.dictionaries(FIELDS, JUNK, max_size=6)
MESSAGES = (
    st.builds(lambda kind, body: update(kind, **body), st.sampled_from([*_HANDLERS, "new"]), BODIES)
    | st.builds(mark, WORDS, time=JUNK)
    | st.builds(lambda body: {"method": "_actp/turn", "params": {"sessionId": "s"} | body}, BODIES)
    | JUNK
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(MESSAGES, max_size=12))
def test_malformed_updates_break_neither_the_fold_nor_the_screen(messages):
    conversation, screen = Conversation("s"), Screen()
    for message in messages:
        for change in conversation.feed(message):
            assert change.part is None or change.turn.parts[change.index] is change.part
            screen.show(change)
    assert all(turn.state == "ended" for turn in conversation.turns[:-1])
    msgspec.to_builtins(conversation.turns)
