"""The client's machine. What the bridge imports stays light: it starts with every editor session.

target     which server, and with which token
text       other people's text, made safe to show

bridge_state  the bridge's end of a link, with no I/O
bridge        the threads and sockets around it
link          a link's options, and the bridge for them
streams       side streams, for threads
guard         what the bridge does to messages
paths         --cwd and --map
stdio         the bridge as an editor's agent command
notices       actp's own words, where an editor shows them
transport     `actp.connect`, for the Python SDK
login_help    an editor's button for `actp login`, and advice that names it
forwarding/   ports and ssh keys

here/      --here: keeps a folder and its copy on the server in step

login      `actp login`
api        requests to a server, and advice when they fail
offers     a server's agents and workspaces
sessions   the HTTP API's session routes
jobs       the job routes: start jobs, and wait for outcomes
lookup     sessions on every known server, by id or title
admin      the server on this machine
starting   starts it in the background
owners     whether a user has sessions on that server

prompt       -p
session_options  --model, --mode, --title and --file
piped_input  what is piped into -p
attach       a session in the terminal
line_editor  attach's input line
folders      the sessions in the folder that --cwd names
terminal     what -p and attach share: a screen, a keyboard and signals
follower     an ACP follower on a bridge, for a thread
screen       a conversation in a terminal
questions    an agent's questions, in a terminal
"""
