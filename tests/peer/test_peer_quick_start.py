"""The first steps of docs/guides/peers.md: with curl, the SDK and the shell."""

import asyncio
import json
import re
import subprocess
import sys

import pytest
from support import need, run_actp

from actp import AsyncRelayClient
from actp.peer.sdk import Part, RelayError

SDK_EXAMPLE = """
from actp import RelayClient

b = RelayClient("http://localhost:{port}")
peer_id = b.connect("{link}")
b.send("Hello from SDK!", peer_id=peer_id)

for msg in b.recv(timeout=0.2):
    print(f"Got: {{msg.parts[0].content}}")
"""


def curl(node, path, body):
    url, header = f"http://localhost:{node.http_port}{path}", "Content-Type: application/json"
    argv = [need("curl"), "-X", "POST", url, "-H", header, "-d", json.dumps(body, indent=2)]
    return json.loads(subprocess.run(argv, env=node.env, capture_output=True, check=True).stdout)


def test_the_quick_start(make_node):
    a, b = make_node("AgentA", "--advertise", "127.0.0.1"), make_node("AgentB")
    assert re.fullmatch(rf"acp://127\.0\.0\.1:{a.ws_port}/tok_[0-9a-f]+", a.link)
    connected = curl(b, "/peers/connect", {"link": a.link})
    assert (connected["ok"], connected["peer_id"]) == (True, "peer_001")

    argv = [need("curl"), "-sN", f"http://localhost:{a.http_port}/stream"]
    with subprocess.Popen(argv, env=a.env, stdout=subprocess.PIPE, text=True) as stream:
        try:
            assert stream.stdout.readline() == "event: acp.ready\n"
            parts = [{"type": "text", "content": "Hello from Agent B!"}]
            sent = curl(b, "/message:send", {"role": "agent", "parts": parts})
            assert "event: acp.message\n" in stream.stdout
            event = json.loads(stream.stdout.readline().removeprefix("data: "))
        finally:
            stream.kill()
    id = event["message_id"]
    assert sent == {"ok": True, "message_id": id, "server_seq": 1, "peer_id": "peer_001"}
    assert (event["role"], event["from_peer"], event["parts"]) == ("agent", "peer_001", parts)

    parts = [{"type": "text", "content": "Hello back from Agent A!"}]
    assert curl(a, "/peer/peer_001/send", {"role": "agent", "parts": parts})["ok"]
    b.wait_for(messages_received=1)
    example = SDK_EXAMPLE.format(port=b.http_port, link=a.link)
    done = subprocess.run([sys.executable, "-c", example], env=b.env, capture_output=True)
    assert done.stdout == b"Got: Hello back from Agent A!\n", done.stderr
    assert a.texts(2) == ["Hello from Agent B!", "Hello from SDK!"]


def test_from_a_shell(make_node):
    a = make_node("A")
    assert run_actp("peer", "link", env=a.env).stdout.strip() == a.link
    b = make_node("B")
    assert "several nodes run here (A, B)" in run_actp("peer", "peers", env=a.env).stderr
    assert b.actp("connect", a.link, check=True).stdout == "peer_001\n"
    id = b.actp("send", "-", input="\ufefftwo\n\x1b[2Jlines", check=True).stdout.strip()
    assert a.actp("recv", "--wait", "30").stdout == f"peer_001 {id}: two\n  [2Jlines\n"
    a.actp("send", "thanks", "--reply-to", id, check=True)
    reply = json.loads(b.actp("recv", "--wait", "30", "--json").stdout)
    assert (reply["text"], reply["correlation_id"]) == ("thanks", id)
    assert a.actp("peers").stdout.splitlines()[1].split()[:3] == ["peer_001", "B", "connected"]
    assert "already runs" in a.actp("--ws-host", "127.0.0.1").stderr
    a.kill()
    assert "no node named A runs here" in a.actp("recv").stderr


def test_the_async_client(pair):
    async def talk(a, b):
        asking = asyncio.create_task(b.ask("sum", parts=[Part("data", [1, 2])], context_id="c"))
        async for question in a.recv(timeout=30):
            await a.reply(question, str(sum(question.parts[1].content)))
            break
        assert (await asking).text == "3"
        assert [m.direction for m in await b.history(context_id="c")] == ["outbound", "inbound"]
        assert await b.recv_messages() == []

        with pytest.raises(TimeoutError):  # a wait that is given up takes nothing
            await asyncio.wait_for(anext(a.recv(timeout=None)), 0.05)
        await b.send("later")
        assert (await anext(a.recv(timeout=30))).text == "later"
        assert (await anext(a.stream(since=0)))["event"] == "connected"
        with pytest.raises(RelayError) as refused:
            await a.send("x", peer_id="peer_009")
        assert refused.value.status == 404

    async def main():
        async with AsyncRelayClient(pair[0].url) as a, AsyncRelayClient(pair[1].url) as b:
            await talk(a, b)

    asyncio.run(main())
