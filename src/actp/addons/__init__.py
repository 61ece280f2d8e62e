"""Features that listen to the server's events, and add no branches to the relay.

audit        the audit log
tool_calls   tool calls' titles and outcomes, for that log
metrics      /metrics, for Prometheus
attention    decides when a session needs a person
notify       tells them through Apprise
push/        tells them through Web Push, on the chat page
forwarding/  ports and keys, between a run and its clients
login        runs an agent's own login for `actp login`
tunnel/      a Cloudflare tunnel to the server
usage        reports of turns, tokens and cost; budgets for the key proxies
"""
