"""python client.py URL: the Python SDK plays test_sdks.py's scenario, and prints what it saw."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager

import acp
from acp.http.client import create_http_stream
from acp.schema import AllowedOutcome, RequestPermissionResponse, TextContentBlock
from acp.ws.client import create_websocket_stream

SETUP = {"cwd": "actp://project", "mcp_servers": []}


class Editor:
    def __init__(self):
        self.said = ""
        self.spoke = asyncio.Event()

    async def request_permission(self, options, **_):
        outcome = AllowedOutcome(outcome="selected", option_id=options[0].option_id)
        return RequestPermissionResponse(outcome=outcome)

    async def session_update(self, update, **_):
        if update.session_update == "agent_message_chunk":
            self.said += update.content.text
            self.spoke.set()

    async def heard(self, call):
        self.said = ""
        await call
        await asyncio.sleep(0)  # the SDK handles updates in tasks, which a reply can overtake
        return self.said


@asynccontextmanager
async def connected(editor, url):
    headers = {"Authorization": f"Bearer {os.environ['TOKEN']}"}
    if url.startswith("http"):
        transport = create_http_stream(url, headers=headers)
    else:
        transport = await create_websocket_stream(url, headers=headers)
    agent = acp.connect_to_agent(editor, transport, use_unstable_protocol=True)
    await agent.initialize(protocol_version=1)
    yield agent
    await agent.close()


async def main(url):
    editor, seen = Editor(), {}

    def prompt(text):
        return agent.prompt(session_id=session, prompt=[TextContentBlock(type="text", text=text)])

    async with connected(editor, url) as agent:
        try:
            await agent.new_session(cwd="/elsewhere", mcp_servers=[])
        except acp.RequestError as error:
            seen["refused"] = error.code
        session = (await agent.new_session(**SETUP)).session_id
        seen["streamed"] = await editor.heard(prompt("stream 200"))
        seen["permitted"] = await editor.heard(prompt("permission"))
        editor.spoke.clear()
        turn = asyncio.create_task(prompt("echo é\u2028!\ngate never"))
        await editor.spoke.wait()
        await agent.cancel(session_id=session)
        seen["cancelled"] = (await turn).stop_reason
    async with connected(editor, url) as agent:
        seen["replayed"] = await editor.heard(agent.load_session(session_id=session, **SETUP))
    async with connected(editor, url) as agent:
        await agent.resume_session(session_id=session, **SETUP)
        seen["recalled"] = await editor.heard(prompt("recall"))
    print(json.dumps(seen))


asyncio.run(main(sys.argv[1]))
