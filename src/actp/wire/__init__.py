"""How messages travel. Nothing here knows of sessions, tokens or agents.

lines           cuts a byte stream into whole lines of bounded size
channel         numbers lines, and resends what was not acknowledged
connection      `LinkProtocol` runs a channel over one WebSocket: acks and heartbeats
codecs          the three frame formats of a link
streams         side streams: bytes beside a link's messages, each with its own window
multiplexed     `MultiplexedProtocol` runs a channel and side streams over one WebSocket
backlog         the messages that wait for room; `lanes` says which may pass which
pieces          joins a long message's pieces, and remembers which messages came early
pacing          how much may be on its way on one socket
keeper_frames   the frame format between the server and a keeper
websocket       WebSocket framing; `masking` is its XOR mask
handshake       the heads of HTTP messages, and a WebSocket client's handshake
rpc, jsontext   read and write JSON-RPC lines without touching what they carry
acp             the few facts of ACP that both the bridge and the server enforce
mcp             the same for MCP; `mcp_tunnel` is the way from an agent to a forwarded server
folders         matches paths and file URIs against folders, of any system
translation     changes the paths in messages, for --cwd and --map
forwarding      the names of what a client can forward
ssh_agent       the messages of ssh-agent
addresses       host names and addresses
key_route       a key proxy's instructions, and the token counts in a model's answer
"""
