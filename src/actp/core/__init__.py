"""What the server decides. No I/O and no clock: the time is `board.now`.

A *link* is one client's ACP connection, a *run* one agent process, and a *session* is live on one
run and watched by any number of links.

records      what the switchboard remembers
states       a session's states, and the legal moves
tables       the records in memory, and what has changed in them
board        the tables, with the current step's output and commands
effects      that output, and those commands
events       what has happened, for listeners

from_client  takes a client's lines
calls        routes one request or notification of a client
from_agent   routes an agent's lines
replies      what an agent's answer changes
questions    the agent's requests to people
mcp          its messages for an MCP server that one client serves

sessions     opening, joining, reviving and closing
forwarded    the commands that stand in for MCP servers on a client's machine
setups       a client that opens a session with other MCP servers or folders
logins       logs a link's next process in as its last one was
turns        a turn's start, end and cancellation
jobs         prompts that the server sends with no client
outcomes     what came of a session's latest work
choices      a session's mode, model and options
configuring  our own requests that set those
slash_commands  sends a session's list of them when a client can take it
runs         starting and stopping agents
lifecycle    links coming and going, exits, and new rules
admission    room for a new link
idling       when a run is stopped
cancelling   the way out of a turn that will not end
timers       what happens by the clock, and at a start

policy       whose sessions and folders a token may use
ownership    which sessions its messages may name
checks       what it may put in a message
folders      which folder a client means
modes        which modes are allowed, and what a refusal needs
usage        what turns use, and a token's budget
"""
