"""Git for sandboxed agents, such that the owner's Git runs nothing that they wrote.

A sandbox gets a Git directory of its user's own in place of each repository's. Objects, refs and
the index pass between the two as data. Any other repository that the agent makes or changes is
stripped of whatever is not known to be harmless. Git itself only ever runs in a sandbox.

watch    what is done when a sandbox starts, before a prompt and after a turn
layout   where the owner's Git looks for things to run
private  a user's own Git directory for one repository
state    reads and changes a Git directory's refs and index
merge    decides which changes pass in each direction
disarm   finds repositories, and sets aside what Git could run in them
patrol   does that as they appear, while a sandbox runs
"""
