"""`actp peer mcp`, as the official MCP client sees it."""

import asyncio
import json
import subprocess
import threading
from types import SimpleNamespace

from mcp import Client, StdioServerParameters
from support import ACTP, clean_environment, wait_until
from support.waiting import PATIENCE_SECONDS

from actp import RelayClient
from actp.peer.mcp_server import PeerTools


def tools_of(node):
    command, *args = [*ACTP, "peer", "mcp", "--name", node.name]
    return Client(StdioServerParameters(command=command, args=args, env=node.env))


async def call(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result
    return json.loads(result.content[0].text)


async def refusal(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error
    return result.content[0].text


def test_two_agents_talk_through_their_tools(pair):
    async def talk():
        async with tools_of(pair[0]) as a, tools_of(pair[1]) as b:
            names = [tool.name for tool in (await a.list_tools()).tools]
            assert names == ["list_peers", "ask_peer", "send_message", "read_messages"]
            assert await call(b, "list_peers") == {
                "peers": [{"id": "peer_001", "name": "A", "connected": True, "skills": []}]
            }

            asking = asyncio.create_task(call(b, "ask_peer", peer="a", text="Why? ✓"))
            [question] = (await call(a, "read_messages", wait_seconds=60))["messages"]
            assert (question["from"], question["text"]) == ("peer_001", "Why? ✓")
            assert await call(b, "read_messages") == {"messages": []}  # a wait holds nothing up
            await call(a, "send_message", text="Because.", reply_to=question["id"])
            assert (await asking)["text"] == "Because."

            assert "do not ask again" in await refusal(b, "ask_peer", text="Slow", wait_seconds=0)
            [slow] = (await call(a, "read_messages", wait_seconds=60))["messages"]
            await call(a, "send_message", text="Late.", reply_to=slow["id"])
            [late] = (await call(b, "read_messages", wait_seconds=60))["messages"]
            assert (late["text"], late["reply_to"]) == ("Late.", slow["id"])

            assert "peer_001 (A)" in await refusal(b, "ask_peer", text="Hi", peer="nobody")
            assert "unknown field `to`" in await refusal(b, "ask_peer", text="Hi", to="A")
            assert "`text`" in await refusal(b, "ask_peer")
            history = (await call(b, "read_messages", history=True))["messages"]
            assert [entry["text"] for entry in history] == ["Why? ✓", "Because.", "Slow", "Late."]

    asyncio.run(talk())


def test_without_a_node_a_call_says_how_to_start_one(tmp_path):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "list_peers"}}
    done = subprocess.run(
        [*ACTP, "peer", "mcp"],
        input=f"nonsense\n{json.dumps(request)}\n",
        env=clean_environment(tmp_path),
        capture_output=True,
        text=True,
        check=True,
    )
    malformed, answer = map(json.loads, done.stdout.splitlines())
    assert malformed["error"]["code"] == -32700
    assert answer["result"]["isError"]
    assert "actp peer --name" in answer["result"]["content"][0]["text"]


def test_a_call_that_is_cancelled_before_its_first_request_takes_no_message(pair, monkeypatch):
    """Its thread would open a new connection, take a message, and have nobody to give it to."""
    a, b = pair
    b.client.send("Keep me")
    wait_until(lambda: a.client.status()["messages_unread"], "the message to arrive")
    cancelled = threading.Event()
    finished = threading.Event()

    class SlowToStart(RelayClient):
        def __enter__(self):
            cancelled.wait(PATIENCE_SECONDS)
            return self

        def __exit__(self, *_):
            self.close()
            finished.set()

    messages = [
        {"id": 1, "method": "tools/call", "params": {"name": "read_messages"}},
        {"method": "notifications/cancelled", "params": {"requestId": 1}},
    ]
    lines = [json.dumps({"jsonrpc": "2.0", **each}).encode() for each in messages]
    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=lines))
    PeerTools(lambda: SlowToStart(a.url)).serve()
    cancelled.set()
    assert finished.wait(PATIENCE_SECONDS)
    assert [message.text for message in a.client.recv_messages()] == ["Keep me"]
