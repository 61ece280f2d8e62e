"""`actp peer mcp`, as the official MCP client sees it."""

import asyncio
import json
import subprocess

from mcp import Client, StdioServerParameters
from support import ACTP, clean_environment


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
