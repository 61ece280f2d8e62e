"""Sockets: dialling, listening, TLS and WebSockets. Nothing here knows of sessions.

endpoint         a host, a port and its TLS
dialler          a byte stream to an endpoint; every outgoing connection starts here
tcp              name look-up, Happy Eyeballs, and the deadline of a dial
proxies          which proxy to use: the environment's, else the system's
proxy_tunnels    CONNECT and SOCKS5
relay            TLS inside an HTTPS proxy's TLS
tls              certificates, pins and trusted roots
ssh_dialler      a byte stream through ssh, to a server's private socket
ssh_login        the one authentication that every ssh to a host shares
ssh_script       a script for a host, whatever its login shell

http_client      requests and WebSocket upgrades that block
blocking_socket  a WebSocket for threads, as the bridge uses it
async_dialler    the dialler on an event loop
socket           a WebSocket on an event loop, accepted or dialled
queued_socket    the same, for an owner that awaits its frames
probes           pings inside their output, which show that a download goes on

listening        the address and the private socket that a server listens on
accepting        takes connections, and limits the idle ones
http             what every HTTP API shares

backoff          how long to wait before trying again
liveness         when a connection counts as dead

key_proxy        adds the owner's key to a sandboxed agent's requests to its model
"""
