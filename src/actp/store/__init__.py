"""The journal on disk. Each of the first four builds on the one before.

journal  the SQLite tables of records, channels and transcripts; a peer node uses them too
usage    the table of what turns have used
archive  the table of sessions, from which the core reads those that are not in memory
steps    the log that a small step commits to, and its folding into the tables
upgrade  converts what older formats stored
reports  sums of usage, for the session API
"""
