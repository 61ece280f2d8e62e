"""The client's side of forwarding. A bridge imports only what its flags ask for.

local_port  listens on this machine's loopback, and carries each connection on a stream
offers      `--forward ports`: listens for the ports that the server offers
fixed       `actp forward`: listens for the ports that the user names
mcp/        runs MCP servers here, for the agent
ssh_agent   `--forward ssh-agent`
"""
