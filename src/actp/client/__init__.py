"""The client's machine. What the bridge imports stays light: it starts with every editor session.

target    which server, and with which token      net     a socket to it: proxy, TLS, pin, HTTP
bridge    a link that outlives its sockets        guard   what the bridge does to messages
paths     --cwd and --map                         stdio   the bridge as an editor's agent command
api       the HTTP API                            admin   the server on this machine
prompt    -p                                      attach  a session in the terminal
offers    a server's agents and workspaces        sessions the HTTP API's session routes
follower  what -p and attach share                rpc     their JSON-RPC over a bridge
screen    a conversation in a terminal            text    other people's text, made safe to show
questions an agent's questions, in a terminal
transport `actp.connect`, for the Python SDK
"""
