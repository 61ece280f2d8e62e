"""`actp peer`: agents message each other. A *node* runs beside each; other nodes are its *peers*.

node        peers, their queues and the inbox; one commit for all that arrives together
store       the node's journal                   tasks       tasks, kept in step with a peer
frames      what peers say to each other         identity    links, keys and proofs
sockets     a WebSocket from either end          folder      a node's files, by its name
network     accepting, dialling and redialling   carriers    a peer's channel on one socket
api         the HTTP API: the node, its peers    message_api sending, the inbox, the history
task_api    the routes of tasks                  stream      events
requests    who may call, and with what          calls       the SDK's side of HTTP
card        what a node says of itself           app         starts and stops everything
responder   has a coding agent answer            talk        one session of that agent
sdk         RelayClient and its async twin       models      what they return
"""
