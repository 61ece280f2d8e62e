"""The state table, turns, and changes that are stored whole or not at all."""

import typing
from collections.abc import Mapping

import msgspec
import pytest
from support import ROOT

from actp.core import lifecycle, records, states, turns
from actp.core.effects import LookUpFolders
from actp.core.records import Outcome
from actp.core.states import State
from actp.server import paths

PERMISSION = "session/request_permission"


def test_the_docs_draw_the_table():
    assert states.diagram() in (ROOT / "docs/internals/architecture.md").read_text()


def test_a_session_goes_through_its_states(script):
    session = script.board.named("a", "s")
    seen = [session.state]
    for event in (
        script.prompt,
        lambda: script.call(script.run, PERMISSION, sessionId="s"),
        lambda: script.update("current_mode_update", currentModeId="yolo"),
        lambda: script.reply({}),
        lambda: script.write(script.link, id=script.read(script.link)[0]["id"], result={}),
        lambda: script.call(script.link, "session/close", sessionId="s"),
        lambda: script.reply({}),
        lambda: script.call(script.link, "session/load", sessionId="s", cwd=script.folder),
    ):
        event()
        seen.append(session.state)
    expected = "idle running waiting configuring waiting running closing stopped opening"
    assert seen == expected.split()
    with pytest.raises(states.IllegalMove):
        script.board.move(session, State.EXPIRED)


def test_a_turn_has_an_identity_an_owner_and_an_outcome_after_a_restart(script):
    params = {"sessionId": "s", "prompt": []}
    script.write(script.link, id="1#actp:mine", method="session/prompt", params=params)
    [turn] = script.board.named("a", "s").turns
    script.reply({"stopReason": "refusal"})
    script.start("a boot", script.board.now)
    ended = script.board.named("a", "s").last_turn
    assert (ended.id, ended.link, ended.label) == (turn.id, script.link.id, "mine")
    assert ended.outcome == Outcome(stop_reason="refusal")


def test_no_field_of_a_record_can_change_without_an_assignment():
    def check(annotation):
        origin = typing.get_origin(annotation) or annotation
        assert origin not in (list, dict, set, bytearray), annotation
        if isinstance(origin, type) and issubclass(origin, msgspec.Struct):
            assert issubclass(origin, records.Record) or origin.__struct_config__.frozen, origin
            for field in msgspec.structs.fields(origin):
                check(field.type)
        elif origin is not Mapping:  # mypy forbids writing to one
            for argument in typing.get_args(annotation):
                check(argument)

    check(records.AnyRecord)


@pytest.mark.parametrize("broken", ["begin", "end"])
def test_a_fault_in_the_middle_of_a_change_leaves_none_of_it(script, monkeypatch, caplog, broken):
    works = getattr(turns, broken)

    def fails_once(*arguments):
        works(*arguments)
        monkeypatch.undo()
        raise RuntimeError("a fault of ours")

    monkeypatch.setattr(turns, broken, fails_once)
    script.prompt()
    session = script.board.named("a", "s")
    if broken == "end":
        script.reply({"stopReason": "end_turn"})
        assert session.last_turn.outcome.error
    else:
        assert script.read(script.run) == [] and not session.prompted
    [answer] = script.read(script.link)
    assert "actp failed" in answer["error"]["message"]
    assert (session.state, session.turns, script.board.requests) == (State.IDLE, (), {})
    marks = b"".join(script.journal.transcript(session.id)).count(b"_actp/turn")
    assert marks == (2 if broken == "end" else 0)
    assert "a fault of ours" in caplog.text
    caplog.clear()  # the fixture would take it for an accident


def test_a_question_that_has_waited_for_hours_outlives_a_restart(script):
    script.settings.agents[0].max_unattended = 3600
    script.prompt()
    lifecycle.leave(script.board, script.link)
    script.wait()
    script.call(script.run, PERMISSION, sessionId="s")
    script.read(script.run)
    script.wait(3600)
    script.start("a boot", script.board.now)
    script.wait()
    assert script.read(script.run) == [] and script.board.questions


def test_a_folder_that_hangs_holds_up_only_its_own_session(script):
    def send(id, method, **params):
        script.write(script.link, commit=False, id=id, method=method, params=params)

    send(1, "session/load", sessionId="old", cwd=script.folder)
    send(2, "session/prompt", sessionId="old", prompt=[])
    send(3, "session/prompt", sessionId="s", prompt=[])
    [lookup] = [c for c in script.engine.commit()[1] if isinstance(c, LookUpFolders)]
    assert [m["params"]["sessionId"] for m in script.read(script.run)] == ["s"]
    lifecycle.folders_found(script.board, lookup.waiter, paths.look_up(lookup.paths))
    script.commit()
    script.reply({})
    assert script.methods(script.run) == ["session/prompt"]


def test_a_look_up_that_a_restart_cut_short_is_made_again(script):
    params = {"cwd": script.folder}
    script.write(script.link, commit=False, id=1, method="session/new", params=params)
    script.engine.commit()
    script.start("a boot", script.board.now)
    assert script.methods(script.run) == ["session/new"]
