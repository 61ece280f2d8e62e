"""How messages travel. Nothing here knows of sessions, tokens or agents.

lines           cuts a byte stream into whole lines of bounded size
channel         numbers lines, and resends what was not acknowledged
connection      `LinkProtocol` runs a channel over one WebSocket: acks and heartbeats
codecs          the two frame formats of a link
keeper_frames   the frame format between the server and a keeper
websocket       WebSocket framing; `masking` is its XOR mask
handshake       the heads of HTTP messages, and a WebSocket client's handshake
rpc, jsontext   read and write JSON-RPC lines without touching what they carry
acp             the few facts of ACP that both the bridge and the server enforce
folders         matches paths and file URIs against folders, of any system
translation     changes the paths in messages, for --cwd and --map
addresses       host names and addresses
"""
