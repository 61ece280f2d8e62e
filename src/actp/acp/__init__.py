"""ACP as a client sees it. No I/O; the only code that knows ACP's shapes for display.

client        requests, replies and the agent's capabilities, on one connection
follower      one session on a client: its conversation, its open questions, and whose turn runs
conversation  builds turns from a transcript
parts         what a turn is made of: messages, tool calls, plans
diffs         a tool call's change to a file, as a unified diff
settings      a session's mode, model, commands and usage
questions     permission requests and forms, and their answers
fields        one field of a form, and the rules for its value
shapes        reads JSON that may not follow the schema
"""
