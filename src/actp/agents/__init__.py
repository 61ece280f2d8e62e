"""Agents' processes.

`launch` works out an agent's command, environment and folder, and `probe` checks that it starts.
A keeper owns a running one. `demo` is an agent that needs no account.

install   the catalog's packages, in actp's own folder    homes     its own settings and login
sandbox   what a confined agent gets to see               programs  the files that its program needs
guarded   what stays read-only in a workspace
offered   making it use a client's key                    overlay   stand-ins for its settings
"""
