"""actp: run coding agents on one machine and use them from any other."""

__version__ = "0.1.0"
