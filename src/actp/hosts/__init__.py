"""Sets a host up over ssh.

join    on the host: the command that each ssh:// connection runs
server  on the host: starts, upgrades and stops the server
layout  where the programs are on a host
"""
