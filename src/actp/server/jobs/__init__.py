"""Jobs: prompts that the server sends, checks and retries by itself. See docs/guides/jobs.md.

service   the job API: start jobs, and describe what came of them
book      the jobs' records: the only module here that reaches into the core
orders    reads and checks a request for jobs
places    decides where a job works: in a copy of its own, or in the folder itself
runner    starts jobs in their turn, and takes each through its stages
commands  runs a set-up command or a check, confined as the agent is
routes    the HTTP API
"""
