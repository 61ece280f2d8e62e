"""`actp serve`: the sockets, processes and clock around the core.

app         starts and stops everything
context     the server, as routes and doors see it; reloads settings and tokens
features    the parts that plug in
hub         runs the engine's steps
storage     the lock and the journal's file
background  a task that lasts as long as a `with`

keepers     starts and adopts keepers
starting    installs and credentials that a run awaits
readiness   whether each agent can start

listening   the address and its TLS
auth        tokens on HTTP requests
api         the HTTP API
admin       the API for this machine's own commands
doors/      each turns one outside protocol into links
socket      a WebSocket, as callbacks
attachment  a link for a door to drive
tunnel/     a Cloudflare tunnel to the server

audit       the audit log
logs        keeps the server's own log files short
notify      tells people that a session needs them
"""
