"""Copies between a stream and a socket. Each direction ends by itself."""

import asyncio
import socket
from contextlib import suppress

from actp.errors import StreamReset
from actp.server.streams import READ_BYTES, Stream


async def splice(stream: Stream, connection: socket.socket) -> None:
    """Returns when both directions have ended. Raises StreamReset."""
    tasks: list[asyncio.Task[object]] = [asyncio.create_task(_to_stream(connection, stream))]
    try:
        await _to_socket(stream, connection)
        tasks.append(asyncio.create_task(stream.wait_reset()))
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)  # the loop must let go of the socket before it is closed


async def _to_socket(stream: Stream, connection: socket.socket) -> None:
    """A peer that takes no more may still have said something, so that is no failure."""
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await stream.read():
            await loop.sock_sendall(connection, data)
        connection.shutdown(socket.SHUT_WR)


async def _to_stream(connection: socket.socket, stream: Stream) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError, StreamReset):
        while data := await loop.sock_recv(connection, READ_BYTES):
            await stream.write(data)
            await asyncio.sleep(0)  # neither call has to wait, and others need the loop
    stream.write_eof()
