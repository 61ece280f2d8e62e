"""`--here`: the agent works on a copy of the client's folder. docs/guides/checkout.md explains it.

bridge    a bridge that keeps files in step with the conversation
lanes     holds a session's messages back, in order, while its files travel
signals   which messages have to wait for files
naming    the client's folders in messages, and the server's names for them
session   when a session's files travel, and who is told what came of it
folder    one folder, and its copy
service   calls to the server's `copies` service
commands  diff, take, undo and copies
drift     for --map: a bridge that warns if the two checkouts differ
reports   what happened to files, in words for the user and for the agent
"""
