"""All that differs between Linux, macOS and Windows.

child       a keeper's view of its agent: pipes, exit, descendants (and `child_windows`)
shell       the login shell's environment, and quoting for it
profiles    the files that the shell reads as it starts
keyboard    the terminal that a person types into
memory      tuning the allocator
polling     waiting for descriptors
threads     work that must not keep a process from ending
sockets     the private sockets of the server and its keepers
short_paths names for Unix sockets whose own paths are too long
bubblewrap  the command for a sandbox; `confine` is the process that it starts with
routes      the addresses that a sandbox cannot reach
syscalls    the system calls that it cannot make
mounts      what covers parts of its workspaces; `placeholders` hold the names that are missing
watchdog    the process beside it
limits      holds a sandbox to its limits on processes and memory
links       following, and not following, the links that a sandboxed agent can make
inotify     learning that a name has appeared in a folder
exact_path  opening a path with no link on the way
processes   starting keepers, ending leftovers, restarting, and knowing that the host rebooted
background_work  the commands that an agent has left running
listeners   the ports that they listen on
networks    which loopback a process has, and sockets in a sandbox's
files       whether a file is open for writing, or was replaced
syncing     putting a file or a folder on the disk
background  a task that lasts as long as a `with`, and awaiting a thread
accounts    whether a connection within this machine comes from our own account
commands    finding a program by its name
pids        whether a process runs
logout      whether logging out ends the server
service     starting the server at login
autostart   starting the tray at login
program     how to start this actp, its place on the PATH, and the user's screen and browser

pipes_windows, console_windows  pipes that select() takes, and output that takes any text
proxy_settings  the proxies that are set in the system or its desktop
key_listener    starts a sandbox's key proxy; `meter` is the count that such proxies share
"""
