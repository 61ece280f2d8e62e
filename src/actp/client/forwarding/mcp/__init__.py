"""`--forward mcp` and `--mcp-config`: MCP servers that run on this machine for a remote agent.

forwarder   puts placeholders in the client's requests, and serves the agents' streams
definition  one server, as its user described it
config      reads --mcp-config files
instance    one start of a server, which outlasts its streams
process     a server that is a command
http        a server that is a URL; `events` reads its server-sent events
"""
