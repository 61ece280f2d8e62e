"""The files under actp's home: settings, tokens and saved remotes.

`schema` and `saved_remote` say what the files hold. `reading` fills those structs from YAML and
names the line of a mistake; `writing` changes files safely. `settings`, `tokens` and `remotes` are
what the rest of actp calls, and `catalog` describes the agents that actp knows. `setup` writes
a server's first settings and `changes` alters them, through `editing`, which keeps comments by
splicing the text where `outline` finds a value.
"""
