"""`actp serve`: the sockets, processes and clock around the core.

app         starts and stops everything
context     the running server, as routes, doors and add-ons see it
feature     what a door or an add-on gives the server

Only these reach into the core on behalf of others:
sessions    the session API: list, subscribe, prompt, answer, cancel, remove
links       admits clients, and finds and ends their links
streams     side streams to and from clients
copies      users' copies of folders: find, fork, measure, remove
own_copies  makes a copy when it is first named, such as a user's own of a workspace
changes     what each session has changed in its folder
jobs/       the job API: start jobs, and describe what came of them
control     events, tokens, and the server's start and end
status      what `actp status` shows

engine      one step: take lines, decide, commit, then send
hub         runs the engine's steps on the event loop
attachment  a link for a door to drive
paths       looks folders up for the core
pruning     keeps the journal within its limits
storage     the lock and the journal's file
reloading   applies changed settings and tokens
watching    knows when a file's save is finished
preflight   whether a server could start

launcher    decides how each agent process starts
environment what agents inherit, kept in step with the profile
keepers     starts and adopts keepers
run_sockets where a run's processes reach the server
gate        holds a keeper's stream back until some work is done
sandbox_git passes a sandbox's commits before a prompt and after a turn, and patrols meanwhile
starting    installs and credentials that a run awaits
startup_port  a port's part in that
readiness   whether each agent can start

auth        tokens on HTTP requests
api         the HTTP API
admin       the API for this machine's own commands
logs        keeps the server's own log files short
"""
