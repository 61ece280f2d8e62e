"""Features that listen to the server's events, and add no branches to the relay.

audit    the audit log
notify   tells people that a session needs them
tunnel/  a Cloudflare tunnel to the server
"""
