"""Nobody can hold the server: work, replies and log lines stay within limits, and nothing is lost.

benchmarks/pauses.py measures how long the same floods keep others waiting.
"""

import asyncio
import json

import pytest
from support import counted, wait_until
from support.client import text_in
from support.floods import (
    RawLink,
    agent_writes,
    idle_connections,
    repeated,
    start_with_few_descriptors,
)
from support.script import Script

from actp.addons import audit
from actp.core import board, from_agent
from actp.net import tls
from actp.server import logs, paths
from actp.server.engine import Engine
from actp.server.hub import Hub
from actp.wire import jsontext, rpc
from actp.wire.channel import Batch


def test_a_stranger_may_send_only_a_short_body(server):
    nested = b'{"code":' + b"[" * 240_000 + b"]" * 240_000 + b"}"
    assert server.http("/chat/pair", "POST", token=None, body=nested).status == 413
    assert server.http("/chat/pair", "POST", token=None, body=b'{"code":"x"}').status == 404


def test_the_slow_parser_gives_up_at_its_limit():
    def nested(depth):
        return b'{"a":%b%b}' % (b"[" * depth, b"]" * depth)

    assert jsontext.members(nested(jsontext.MAX_DEEP_TOKENS // 2 - 1))
    assert jsontext.members(nested(jsontext.MAX_DEEP_TOKENS // 2 + 1)) is None


def test_an_agents_noise_is_logged_a_little_and_its_last_words_precede_its_exit(server):
    client = server.connect()
    prompt = agent_writes("x\n", 100_000) + "\nflood 50\nexit"
    turn = client.prompt(client.new_session(), prompt)
    assert turn.error()
    assert text_in(turn.messages()) == counted(50)
    assert server.log().count("cannot be forwarded") <= 2 * logs.REPEATS_A_MINUTE


def test_a_flood_of_refusals_is_answered_in_full_and_audited_in_part(server):
    with RawLink(server) as link:
        link.send(repeated(2000, "session/new", cwd="actp://elsewhere", mcpServers=[]))
        link.catch_up()
        assert [json.loads(line)["id"] for line in link.lines[1:-1]] == list(range(2000))
    assert len(server.audit("cwd_rejected")) == audit.REPEATS_A_MINUTE
    assert [entry["count"] for entry in server.audit("entries_omitted")][-2:] == ["512", "1024"]


def test_a_client_that_quits_behind_a_flood_is_heard_to_the_end(server):
    with RawLink(server) as link:
        link.send(b"x\n" * 20_000 + rpc.notification("_test/last", {}) + b"\n")
        link.say_bye()
        wait_until(lambda: server.agent_received("_test/last"))
        wait_until(lambda: server.audit("link_ended"))


def test_a_flood_is_routed_over_many_turns_and_each_commit_counts_what_it_routed(tmp_path):
    script = Script(tmp_path)
    notes = [rpc.notification("_test/note", {"n": number}) + b"\n" for number in range(300)]

    def clock():
        clock.now += 0.001  # each reading finds a millisecond gone
        return clock.now

    async def flood():
        clock.now = script.board.now
        hub = Hub(script.engine, clock)
        channel = hub.channel(script.link)
        before = channel.received
        data = channel.accept(Batch(before + 1, len(notes), b"".join(notes)))
        hub.receive_soon(script.link, data)
        forwarded = []
        turns = 0
        while len(forwarded) < len(notes):
            await asyncio.sleep(0)
            turns += 1
            forwarded += script.read(script.run)
            assert channel.settled - before == len(forwarded)
        assert turns > 3
        assert [message["params"]["n"] for message in forwarded] == list(range(300))
        hub.receive_soon(script.link, channel.accept(Batch(before + 301, len(notes), data)))
        await asyncio.sleep(0)
        assert before + 300 < channel.settled < channel.received
        return channel.settled, Engine(script.journal, script.rules(), clock.now, "a boot")

    settled, restarted = asyncio.run(flood())
    assert restarted.channels[script.link.id].received == settled


@pytest.mark.parametrize(
    ("secure", "first_words"),
    [
        (False, b""),
        (True, b""),
        (False, b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"),
        (False, b"GET /api/v1/info HTTP/1.1\r\nHost: x\r\n\r\n"),
        (False, b"POST /chat/pair HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n"),
    ],
    ids=["silent", "before TLS", "kept alive", "refused", "slow body"],
)
def test_idle_strangers_leave_descriptors_for_users(make_server, tmp_path, secure, first_words):
    own = str(tmp_path / "own.pem")
    pin = f"#sha256={tls.own_certificate(own)}" if secure else ""
    server = make_server(start=False, **({"tls_cert": own, "tls_key": own} if secure else {}))
    url = start_with_few_descriptors(server, 256).url + pin
    earlier = server.connect(via=url)
    with idle_connections(server, 300, first_words):
        for client in (server.connect(via=url), earlier):
            assert client.ask(client.new_session(), "echo here") == "here"
    assert "Too many open files" not in server.log()
    assert not server.audit("link_resumed")


def test_look_ups_take_a_few_threads_and_one_that_hangs_takes_one():
    queue = paths.LookupQueue()

    def ready(token):
        return queue.take_ready(token, lambda waiter: True)

    for number in range(200):
        queue.add(paths.Lookup("ann", ("/hangs",), number))
        queue.add(paths.Lookup("ann", (f"/{number}",), number))
    started = ready("ann")
    assert len(started) == paths.MAX_RUNNING_LOOKUPS
    assert [each.paths for each in started].count(("/hangs",)) == 1
    assert ready("ann") == []
    queue.add(paths.Lookup("bob", ("/hangs",), 0))
    assert len(ready("bob")) == 1
    queue.finish(started[1])
    assert [each.paths for each in ready("ann")] == [("/15",)]


def test_malformed_lines_get_few_replies_and_few_log_lines(server):
    with RawLink(server) as link:
        link.send(b"x\n" * 200_000 + b'{"id":"mine","method":"m",broken}\n')
        link.catch_up()
        ids = [json.loads(line)["id"] for line in link.lines[1:-1]]
    assert ids == [None] * board.PARSE_ERRORS_A_MINUTE + ["mine"]
    assert server.log().count("not a JSON-RPC message") <= 2 * logs.REPEATS_A_MINUTE


def test_a_session_is_replayed_only_so_often(tmp_path):
    script = Script(tmp_path)

    def load():
        script.call(script.link, "session/load", sessionId="s", cwd=script.folder)
        return "result" in script.read(script.link)[-1]

    assert sum(load() for _ in range(50)) == board.REPLAYS_A_PERIOD
    script.wait(board.REPLAY_PERIOD_SECONDS)
    assert load()


def test_an_agent_may_have_only_so_many_questions_open(tmp_path):
    script = Script(tmp_path)
    most = from_agent.MAX_OPEN_QUESTIONS
    script.engine.receive(script.run, repeated(most + 5, "_test/question", sessionId="s"))
    script.commit()
    assert len(script.read(script.link)) == most
    assert [refusal["id"] for refusal in script.read(script.run)] == list(range(most, most + 5))
