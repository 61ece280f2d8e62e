"""The middleware that every HTTP API shares."""

import asyncio

import pytest
from aiohttp.test_utils import make_mocked_request

from actp.net.http import refusals


@pytest.mark.parametrize("client_left", [False, True])
def test_a_lost_connection_is_a_fault_only_if_the_client_is_still_there(client_left):
    async def handler(request):
        raise ConnectionResetError("Cannot write to closing transport")

    request = make_mocked_request("GET", "/")
    request.transport.is_closing.return_value = client_left
    if client_left:
        assert asyncio.run(refusals(request, handler)).status == 400
    else:
        with pytest.raises(ConnectionResetError):
            asyncio.run(refusals(request, handler))
