"""actp beside its peers, on loopback: `python -m benchmarks [--quick] [NAME...]`.

Each module here is one table. To add one, write a module with a docstring and
`run(quick: bool) -> Table`; it is found by itself. `rig/` has the agent, the client and the peers,
and the server and the failing network are those of the tests.
"""
