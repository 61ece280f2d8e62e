"""Agents' processes.

`launch` works out an agent's command, environment and folder, and `probe` checks that it starts.
A keeper owns a running one. `demo` is an agent that needs no account.

mcp_shim  stands in for a forwarded MCP server: `mcp_shim_state` decides, `mcp_command` starts it
install   installs the catalog's packages in actp's own folder
homes     an agent's own settings folder, or its home in a sandbox
offered   makes an agent use the key that a client offered
owner_keys  finds the owner's key for Claude Code, Codex and Gemini
withheld  keeps the owner's secrets out of a sandbox
logins    the login files in a sandbox's home
overlay   files that stand in for an agent's settings
sandbox   what a confined agent can see
programs  the files that an agent's program needs
listing   lists a workspace's folders quickly
guarded   what stays read-only in a workspace
git       keeps the owner's Git from running what a confined agent wrote
"""
