"""Sets a host up over ssh. `setup.up` and `setup.down` are what other packages call.

On the laptop:

setup     the steps of `actp up` and `actp down`
shell     runs scripts on the host, and uploads folders
probe     the host's system, its Python, and the actp that it has
bundle    this actp and its libraries, for that system
staging   links and modes, which a folder on Windows cannot hold
tools     Python, Node and Git for a host that lacks them

On the host:

manage    what `up` and `down` ask of the uploaded actp
programs  which tools are missing, and which uploads are in use
server    starts, upgrades and stops the server
join      the command that each ssh:// connection runs

On both:

layout    where the programs are on a host
messages  the questions and answers of `manage`
"""
