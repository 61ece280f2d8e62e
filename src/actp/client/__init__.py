"""The client's machine. What the bridge imports stays light: it starts with every editor session.

target    which server, and with which token      net     a socket to it: proxy, TLS, pin, HTTP
bridge    a link that outlives its sockets        guard   what the bridge does to messages
paths     --cwd and --map                         stdio   the bridge as an editor's agent command
api       the HTTP API                            admin   the server on this machine
prompt    -p                                      attach  a session in the terminal
offers    a server's agents and workspaces
transport `actp.connect`, for the Python SDK
"""
