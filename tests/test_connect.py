"""`actp.connect`, and the example that uses it."""

import asyncio
import subprocess
import sys

import pytest
from support import ROOT, counted, wait_until
from support.client import text_in
from support.waiting import PATIENCE_SECONDS

import actp


def test_the_example_outlives_a_cut_and_a_crash(server):
    proxy = server.proxy()
    argv = [sys.executable, ROOT / "examples/bot.py", f"test@{proxy.url}", "actp://project"]
    env = server.client_env | {"ACTP_TOKEN": server.token}
    prompt = "bursts 3 100\npermission"
    with subprocess.Popen([*argv, prompt], env=env, stdout=subprocess.PIPE, text=True) as bot:
        try:
            server.open_gate("burst-0")
            said = bot.stdout.read(len(counted(100)))
            proxy.cut()
            server.open_gate("burst-1")
            server.kill()
            server.open_gate("burst-2")
            server.start()
            said += bot.stdout.read()
            assert bot.wait(PATIENCE_SECONDS) == 0
        finally:
            bot.kill()
    assert said.startswith(counted(300))
    assert len(server.agent_received("session/prompt")) == 1
    assert server.agent_received(None)[-1]["result"]["outcome"]["optionId"].startswith("reject")
    assert server.audit("link_ended")[0]["code"] == "bye"


async def start(transport, method, **params):
    await transport.send({"jsonrpc": "2.0", "id": method, "method": method, "params": params})


async def until_reply(transport):
    messages = [await transport.receive()]
    while "method" in messages[-1]:
        messages.append(await transport.receive())
    return messages


async def start_turn(transport, text):
    await start(transport, "initialize", protocolVersion=1, clientCapabilities={})
    await until_reply(transport)
    await start(transport, "session/new", cwd="/w/app", mcpServers=[])
    session = (await until_reply(transport))[-1]["result"]["sessionId"]
    prompt = [{"type": "text", "text": text}]
    await start(transport, "session/prompt", sessionId=session, prompt=prompt)


def test_a_program_that_reads_late_loses_nothing_and_can_close_unread(server):
    async def program():
        options = {"token": server.token, "maps": {"/w/app": "actp://project"}}
        for name in ("reads", "leaves"):
            transport = await actp.connect(f"test@{server.url}", **options)
            await start_turn(transport, f"stream 200 1\nflood 20000\nshell touch {name}")
            await asyncio.to_thread(wait_until, (server.workspace / name).exists)
            if name == "reads":
                text = text_in(await until_reply(transport))
                assert text.startswith(counted(200) + counted(20000))
            await transport.close()
            assert await transport.receive() is None

    asyncio.run(program())
    assert [entry["code"] for entry in server.audit("link_ended")] == ["bye", "bye"]


def test_a_mapped_folder_may_have_an_equals_sign(server):
    (folder := server.workspace / "year=2027").mkdir()

    async def program():
        maps = {"/local": "actp://project/year=2027"}
        async with actp.connect(f"test@{server.url}", token=server.token, maps=maps) as transport:
            await start(transport, "initialize", protocolVersion=1)
            await until_reply(transport)
            await start(transport, "session/new", cwd="/local", mcpServers=[])
            await until_reply(transport)

    asyncio.run(program())
    assert server.agent_received("session/new")[0]["params"]["cwd"] == str(folder)


def test_failures_say_why(server):
    async def program():
        with pytest.raises(actp.ActpError, match="token"):
            await actp.connect(f"test@{server.url}", token="actp_wrong")
        with pytest.raises(actp.ActpError, match="claude@workstation"):
            actp.connect("test")

        transport = actp.connect(f"test@{server.url}", token=server.token, cwd="actp://project")
        await start_turn(transport, "hang never")
        server.actp("token", "revoke", "laptop", check=True)
        assert "revoked" in (await until_reply(transport))[-1]["error"]["message"]
        assert await transport.receive() is None
        with pytest.raises(actp.ActpError, match="revoked"):
            await start(transport, "session/list")
        await transport.close()

    asyncio.run(program())


def test_tasks_that_handle_updates_start_before_the_reply_is_given(server):
    async def program():
        options = {"token": server.token, "maps": {"/w/app": "actp://project"}}
        async with actp.connect(f"test@{server.url}", **options) as transport:
            await start_turn(transport, "echo hi")
            session = (await until_reply(transport))[0]["params"]["sessionId"]
            await start(transport, "session/load", sessionId=session, cwd="/w/app", mcpServers=[])
            handlers = []
            while "method" in (message := await transport.receive()):  # as the SDK does
                handlers.append(asyncio.create_task(note(message)))
            assert handlers
            assert all(handler.done() for handler in handlers)

    async def note(message):
        return message

    asyncio.run(program())
