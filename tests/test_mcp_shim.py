"""The agent's end of a forwarded MCP server, with made-up time and hand-delivered lines."""

import json

from actp.agents.mcp_shim_state import GAP_SECONDS, LATE_SECONDS, ShimState
from actp.wire.mcp_tunnel import HISTORY_BYTES, History, control


class Shim:
    def __init__(self):
        self.now = 0.0
        self.state = ShimState("laptop", "id", self.now)

    def agent(self, **message):
        self.state.agent_sent(json.dumps(message).encode(), self.now)

    def process(self, **message):
        self.state.server_sent(json.dumps(message).encode(), self.now)

    def control(self, kind, **fields):
        self.state.server_sent(control(kind, **fields), self.now)

    def call(self, id):
        self.agent(id=id, method="tools/call", params={"name": "tool"})

    def wait(self, seconds):
        self.now += seconds
        self.state.tick(self.now)

    def disconnect(self):
        self.state.disconnected(self.now)

    def take(self, side):
        lines = getattr(self.state, side)
        taken = [json.loads(line) for line in lines if line]
        lines.clear()
        return taken

    def sent(self):
        return [(m.get("method"), m.get("id")) for m in self.take("to_server")]

    def failures(self):
        results = {m["id"]: m["result"] for m in self.take("to_agent")}
        assert all(result["isError"] for result in results.values())
        return {id: result["content"][0]["text"] for id, result in results.items()}


def greeted():
    """Its process has received two lines."""
    shim = Shim()
    shim.control("ready", process="first", received=0)
    shim.agent(id=0, method="initialize", params={"protocolVersion": "v"})
    shim.process(id=0, result={})
    shim.agent(method="notifications/initialized")
    shim.take("to_agent")
    shim.sent()
    return shim


def test_a_short_gap_loses_nothing_and_repeats_nothing():
    shim = greeted()
    shim.call(1)
    shim.call(2)
    shim.disconnect()
    shim.call(3)
    shim.wait(GAP_SECONDS - 1)
    shim.control("ready", process="first", received=3)
    assert shim.sent() == [("tools/call", 2), ("tools/call", 3)]
    shim.wait(10 * GAP_SECONDS)
    assert shim.take("to_agent") == [], "a call may take as long as it likes"


def test_while_the_laptop_sleeps_calls_fail_and_none_is_sent_when_it_wakes():
    shim = greeted()
    shim.call(1)
    shim.call(2)
    shim.disconnect()
    shim.call(3)
    shim.wait(GAP_SECONDS)
    failed = shim.failures()
    assert "may have been carried out" in failed[1]
    assert "may have been carried out" in failed[2]
    assert "was not run" in failed[3]
    shim.call(4)
    shim.wait(LATE_SECONDS)
    assert "was not run" in shim.failures()[4]

    shim.control("ready", process="first", received=3)
    shim.process(id=1, result={})
    shim.call(5)
    assert shim.sent() == [("notifications/cancelled", None)] * 2 + [("tools/call", 5)]
    assert shim.take("to_agent") == [], "a call has one answer"


def test_a_new_process_gets_the_whole_handshake_and_the_settings_first():
    shim = greeted()
    shim.agent(id=1, method="resources/subscribe", params={"uri": "a"})
    shim.process(id=1, result={})
    shim.take("to_agent")
    shim.call(2)
    shim.agent(id=3, method="tools/list")
    shim.disconnect()
    shim.call(4)
    shim.control("ready", process="second", received=0)
    assert list(shim.failures()) == [2]
    [greeting] = shim.take("to_server")
    assert (greeting["method"], greeting["params"]) == ("initialize", {"protocolVersion": "v"})
    shim.process(id=greeting["id"], result={})
    initialized, subscription, *rest = shim.sent()
    assert (initialized[0], subscription[0]) == ("notifications/initialized", "resources/subscribe")
    assert rest == [("tools/list", 3), ("tools/call", 4)]
    shim.process(id=subscription[1], result={})
    assert shim.take("to_agent") == []


def test_a_late_answer_does_not_reach_the_next_process():
    shim = greeted()
    shim.process(id=7, method="elicitation/create")
    shim.disconnect()
    shim.control("ready", process="second", received=0)
    shim.process(id=shim.sent()[0][1], result={})
    shim.process(id=7, method="elicitation/create")
    old, withdrawal, new = shim.take("to_agent")
    assert withdrawal["params"] == {"requestId": old["id"]}
    shim.sent()
    shim.agent(id=old["id"], result={"action": "accept"})
    shim.agent(id=new["id"], result={"action": "decline"})
    assert shim.take("to_server") == [{"id": 7, "result": {"action": "decline"}}]


def test_a_call_that_a_dying_process_never_got_is_tried_on_one_more():
    shim = Shim()
    shim.call(1)
    for process in ("first", "second"):
        assert shim.state.wants_connection
        shim.control("ready", process=process, received=0)
        assert shim.sent() == [("tools/call", 1)]
        shim.control("ended", reason="exited with code 1", received=0)
        shim.disconnect()
    assert "exited with code 1. This request was not run" in shim.failures()[1]
    assert not shim.state.wants_connection


def test_a_subscription_outlasts_any_gap():
    shim = Shim()
    shim.control("ready", process="first", received=0)
    shim.agent(id=1, method="subscriptions/listen")
    shim.disconnect()
    shim.wait(100 * GAP_SECONDS)
    shim.control("ready", process="second", received=0)
    assert (shim.sent(), shim.take("to_agent")) == ([("subscriptions/listen", 1)], [])


def test_a_history_gives_back_only_what_it_has_whole():
    history = History()
    for line in (b"a", bytes(HISTORY_BYTES), b"b", b"c"):
        history.add(line)
    assert [history.rewind(count) for count in (0, 5, -1, None, True)] == [None] * 5
    assert history.rewind(2) == [b"b", b"c"]
    assert history.rewind(2) == []
