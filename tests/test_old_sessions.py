"""Sessions that are not in use leave memory, and keep their owners and their place in the list."""

import gc

from support import wait_until

from actp.core import lifecycle
from actp.core.tables import MAX_ID, Cursor, Query
from actp.server.pruning import UNPROMPTED_SECONDS
from actp.store.archive import PAGE_ROWS


def use_and_close(script, name, prompt=True):
    script.board.now += 1
    script.call(script.link, "session/new", cwd=script.folder)
    script.reply({"sessionId": name})
    if prompt:
        script.call(script.link, "session/prompt", sessionId=name, prompt=[])
        script.reply({"stopReason": "end_turn"})
    script.call(script.link, "session/close", sessionId=name)
    script.reply({})
    script.read(script.link)


def names(script, **query):
    return [session.client_session_id for session in script.board.newest(Query(**query))]


def test_they_leave_memory_and_are_listed_in_order_with_those_in_it(script):
    old = [f"old-{number}" for number in range(PAGE_ROWS + 10)]
    for name in old:
        use_and_close(script, name)
    script.wait()
    assert [session.client_session_id for session in script.board.sessions.values()] == ["s"]
    middle = script.board.named("a", "old-100")
    assert names(script) == names(script, user="ann", agent="a") == [*reversed(old), "s"]
    assert names(script, after=Cursor.of(middle)) == [*reversed(old[:100]), "s"]
    assert names(script, prefix="old-10") == [n for n in reversed(old) if n.startswith("old-10")]
    assert names(script, user="bob") == names(script, agent="b") == []


def test_one_on_the_disk_keeps_its_owner(script):
    use_and_close(script, "old")
    script.call(script.link, "session/close", sessionId="s")
    script.reply({})
    script.wait()
    assert not script.board.sessions
    bob = script.connect("bob")
    script.call(bob, "_session/list")
    script.call(bob, "session/load", sessionId="old", cwd=script.folder)
    assert [answer["error"]["code"] for answer in script.read(bob)] == [-32602, -32002]


def test_whoever_holds_an_evicted_session_holds_the_only_one(script):
    use_and_close(script, "old")
    held = script.board.named("a", "old")
    script.wait()
    assert held.id not in script.board.sessions
    held.title = "changed while evicted"
    assert script.board.named("a", "old") is held
    script.wait()
    del held
    gc.collect()
    assert script.board.named("a", "old").title == "changed while evicted"


def test_one_that_was_never_prompted_is_dropped_once_nobody_has_it_open(script):
    use_and_close(script, "empty", prompt=False)
    use_and_close(script, "used")
    script.wait(UNPROMPTED_SECONDS / 4)
    assert names(script) == ["used", "empty", "s"]
    script.wait(UNPROMPTED_SECONDS)
    assert names(script) == ["used", "s"] and script.board.named("a", "empty") is None


def test_an_editors_empty_threads_are_not_listed_once_it_has_gone(server):
    client = server.connect()
    used, empty = client.new_session(), client.new_session()
    client.ask(used, "echo a")

    def listed():
        return {session["id"] for session in server.http("/api/v1/sessions").json()["sessions"]}

    assert listed() == {used, empty}
    client.kill()
    wait_until(lambda: listed() == {used})


def test_ids_start_again_below_two_to_the_31_and_skip_those_in_use(script):
    use_and_close(script, "old")
    script.wait()
    taken = {script.link.id, script.run.id, *(s.id for s in script.board.newest(Query()))}
    script.board.last_id = MAX_ID - 1
    other = script.join()
    assert other.id == MAX_ID and other.home not in taken
    script.start("a boot", script.board.now)
    assert taken.isdisjoint(script.board.new_id() for _ in range(20))
    lifecycle.attach(script.board, script.board.links[other.id])
    script.update("agent_message_chunk", content={"text": "x" * 20_000})
    assert script.methods(other)[-1] == "session/update"
