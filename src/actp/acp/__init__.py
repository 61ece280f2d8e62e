"""ACP as a client sees it. No I/O; the only code that knows ACP's shapes for display.

conversation  builds turns from a transcript
"""
