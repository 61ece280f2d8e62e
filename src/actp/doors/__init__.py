"""Each door turns one outside protocol into links. None holds policy or routing.

link            actp's own wire, which the bridge speaks
stream_link     the same wire with side streams only, and no agent
copies          the side streams that carry files to and from a user's copies
acp_websocket   ACP's WebSocket transport; `acp_messages` is what it shares with the next
acp_http        ACP's Streamable HTTP transport; `acp_connection` is one of its connections
harness         a WebSocket with an agent process of its own
ahp/            the Agent Host Protocol, for VS Code
chat/           the chat page, for a phone

The last two share these:

own_links       links on which the door is the ACP client itself
viewers         limits the sockets that show sessions
placeholders    what their folder pickers leave out
"""
