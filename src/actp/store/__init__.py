"""The journal on disk.

journal  the SQLite tables
steps    the log that a small step commits to, and its folding into the tables
"""
