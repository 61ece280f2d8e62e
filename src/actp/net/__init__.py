"""Sockets: dialling, listening, TLS and WebSockets. Nothing here knows of sessions."""
