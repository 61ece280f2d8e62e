"""`actp serve`: the sockets, processes and clock around the core.

app         starts, reloads and stops everything        hub        runs the engine's steps
keepers     starts and adopts keepers                   storage    the lock and the journal's file
auth        tokens on HTTP requests                     api        the HTTP API
admin       the API for this machine's own commands     audit      the audit log
readiness   whether each agent can start                listening  the address and its TLS
socket      a WebSocket, as callbacks                   attachment a link for a door to drive
context     the server, as routes and doors see it      features   the parts that plug in
tunnel/     a Cloudflare tunnel to the server
notify      tells people that a session needs them
starting    installs and credentials that a run awaits
logs        keeps the server's own log files short
background  a task that lasts as long as a `with`
doors/      each turns one outside protocol into links
"""
