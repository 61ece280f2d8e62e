"""The files under actp's home: settings, tokens and saved remotes.

home       where the files are                   schema        what the settings and tokens hold
settings   loads and checks the settings         tokens        loads, creates and revokes tokens
remotes    finds a saved remote quickly          saved_remote  what a remote holds
keychain   remotes' tokens in the OS keychain    remote_store  adds, edits and removes remotes
catalog    the agents that actp knows            harnesses     the agents in AGENT_CONFIG_PATH
reading    YAML to structs; a mistake's line     values        durations, sizes and the like
setup      a server's first settings             changes       alters them, through `editing`
editing    splices YAML, keeping its comments    outline       where a value is in that text
writing    the atomic write, and file locks      saving        stores an edit to a YAML file
names      names that actp makes up              fleet         a fleet's tokens, and a host's copy
editors    editors' own settings files           jsonc         splices JSON, keeping its comments
last_run   a server's paths, for when its settings have a mistake; why it did not start
ssh_url    the address of a server that is reached by ssh
copies     where a server keeps its copies of folders
renaming   renames a workspace, in the settings and in the tokens
sharing    changes a file that another program has open
screen     whether a person could see a window
budgets    a token's limit on a model's tokens for each day
remote_cache  the saved remotes as JSON, which the bridge can read before it dials
"""
