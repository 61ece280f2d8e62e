"""A request for jobs, as the HTTP API takes it. api/openapi.yaml describes its fields."""

import uuid
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from actp.acp.client import capabilities, initialize_params
from actp.acp.parts import text_block
from actp.acp.shapes import string
from actp.core.records import JobOrder
from actp.errors import Refused
from actp.wire import acp
from actp.wire.jsontext import encode

MAX_ATTEMPTS = 50  # in one request
MAX_RETRIES = 20
MAX_COMMAND_CHARACTERS = 8000
MAX_NAME_CHARACTERS = 200

SessionId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\Z")]
Command = Annotated[str, Meta(max_length=MAX_COMMAND_CHARACTERS, pattern=r"\A[^\x00]*\Z")]
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARACTERS)]


class JobRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, rename="camel"):
    prompt: str | list[dict[str, Any]]
    # One for each attempt. The client chooses them, so that it can safely send the request again.
    ids: Annotated[list[SessionId], Meta(min_length=1, max_length=MAX_ATTEMPTS)] = msgspec.field(
        default_factory=lambda: [str(uuid.uuid4())]
    )
    cwd: str = ""
    here: bool = False  # `cwd` is in a client's copy: start from what that client last sent
    own_copy: bool = False  # refuse the job if it cannot have one
    answer: Literal["yes", "no"] | None = None
    check: Command = ""
    retries: Annotated[int, Meta(ge=0, le=MAX_RETRIES)] = 0
    setup: Command | None = None  # None defers to the project
    model: Name = ""
    mode: Name = ""
    title: Annotated[str, Meta(max_length=acp.MAX_TITLE_CHARACTERS)] = ""
    batch: Name = ""


def parse(body: bytes) -> JobRequest:
    """Raises Refused."""
    try:
        return msgspec.json.decode(body, type=JobRequest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refused(400, "bad_request", f"cannot read the job: {error}") from None


def to_order(request: JobRequest) -> JobOrder:
    """Raises Refused."""
    blocks = [text_block(request.prompt)] if isinstance(request.prompt, str) else request.prompt
    if not all(string(block.get("type")) for block in blocks):
        raise Refused(400, "bad_request", "each block of the prompt needs a type")
    if not any(block["type"] != "text" or string(block.get("text")).strip() for block in blocks):
        raise Refused(400, "bad_request", "the prompt is empty")
    if request.retries and not request.check.strip():
        raise Refused(400, "bad_request", "only a job with a check can be retried")
    offered = capabilities(forms=request.answer is None)
    del offered["_meta"]  # that is addressed to the server, and these go straight to the agent
    return JobOrder(
        prompt=encode(blocks),
        initialize=encode(initialize_params("actp-run", offered)),
        answer=request.answer or "",
        check=request.check.strip(),
        retries=request.retries,
        setup=request.setup and request.setup.strip(),
        model=request.model,
        mode=request.mode,
        title=request.title,
        batch=request.batch,
    )
