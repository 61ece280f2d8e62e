"""Agents' processes.

`launch` works out an agent's command, environment and folder, and `probe` checks that it starts.
A keeper owns a running one. `demo` is an agent that needs no account.
"""
