"""Ask a remote agent one thing, through the official ACP SDK. When asked, allow only reading.

    pip install agent-client-protocol
    python examples/bot.py claude@workstation actp://website "What does this project do?"

The turn goes on through a lost network and a restart of the server.
"""

import asyncio
import sys

import acp
from acp.schema import AllowedOutcome, DeniedOutcome, RequestPermissionResponse, TextContentBlock

import actp


class Bot:
    async def session_update(self, session_id, update, **_):
        if update.session_update == "agent_message_chunk" and update.content.type == "text":
            print(update.content.text, end="", flush=True)

    async def request_permission(self, session_id, tool_call, options, **_):
        wanted = "allow_once" if tool_call.kind in ("read", "search") else "reject_once"
        for option in options:
            if option.kind == wanted:
                chosen = AllowedOutcome(outcome="selected", option_id=option.option_id)
                return RequestPermissionResponse(outcome=chosen)
        return RequestPermissionResponse(outcome=DeniedOutcome(outcome="cancelled"))


async def main(address, folder, question):
    async with actp.connect(address) as transport:
        agent = acp.connect_to_agent(Bot(), transport)
        await agent.initialize(protocol_version=1)
        session = await agent.new_session(cwd=folder, mcp_servers=[])
        prompt = [TextContentBlock(type="text", text=question)]
        await agent.prompt(session_id=session.session_id, prompt=prompt)
        await agent.close()
    print()


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        asyncio.run(main(*sys.argv[1:]))
    except (actp.ActpError, acp.RequestError) as error:
        sys.exit(f"bot: {error}")
