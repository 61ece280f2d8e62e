"""`actp peer`: agents message each other. A *node* runs beside each; other nodes are its *peers*.

app          starts and stops everything
node         peers, their queues and the inbox
commits      group commit: one transaction and one disk sync for the changes that come together
store        the node's journal
tasks        tasks, and how two nodes' changes to one are merged
frames       the messages between nodes
identity     links, keys and proofs
card         the node's agent card
folder       where a node keeps its files
network      the handshake, accepting, dialling and redialling
sockets      a WebSocket, accepted or dialled
carriers     a peer's channel on one socket
requests     the HTTP API's access checks, request parsing and error responses
api          routes for the node, its peers and its skills
message_api  routes for sending, the inbox and the history
task_api     routes for tasks
stream       the event stream, and the JSON form of events
responder    has a coding agent answer messages
talk         one session of that agent
mcp_server   `actp peer mcp`
mcp_tools    the tools that it offers
sdk          RelayClient and AsyncRelayClient
calls        the SDK's HTTP connections
models       what the SDK returns and raises
"""
