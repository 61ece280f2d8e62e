"""What the server decides. No sockets and no clock: callers pass `now`.

A *link* is one client's ACP connection, a *run* one agent process, and a *session* is live on one
run and watched by any number of links.

engine        one step: accept lines, decide, commit, and only then send
steps         the log that a small step commits to, and its folding into the journal
journal       the SQLite tables
records       what the switchboard remembers, and the commands that it gives
board         the records in memory, and what the current step has changed
from_client   routes a client's messages
from_agent    routes an agent's
replies       what an agent's answer changes
questions     the agent's requests to people
sessions      opening, joining and reviving
choices       a session's mode, model and options
runs          starting and stopping agents
lifecycle     links coming and going; timers
policy        what a token may do
conversation  folds a transcript into turns
"""
