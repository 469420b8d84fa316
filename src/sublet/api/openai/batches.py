"""OpenAI's batches. A job answers their lines, in `sublet.platform.batch.batch_run`."""

import time
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response

from sublet import limits
from sublet.api.common.auth import Authenticated, services_of
from sublet.api.common.bodies import describe, json_response, read_json
from sublet.api.openai.calls import ENDPOINTS
from sublet.api.openai.files import After, Lifetime, Listing, View, listing_response
from sublet.api.openai.parameters import Metadata
from sublet.errors import InvalidInput
from sublet.platform.batch import batches
from sublet.platform.batch.batches import Batch, Status
from sublet.platform.batch.inputs import Problem
from sublet.store.database import new_id

MAX_PAGE_BATCHES = 100

router = APIRouter(prefix="/batches", tags=["OpenAI"])


class Expiry(msgspec.Struct, forbid_unknown_fields=True):
    anchor: Literal["created_at"]
    seconds: Lifetime


class NewBatch(msgspec.Struct, forbid_unknown_fields=True):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"]
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None


class Problems(msgspec.Struct):
    data: list[Problem]
    object: Literal["list"] = "list"


class BatchView(View, kw_only=True):
    object: Literal["batch"] = "batch"
    endpoint: str
    model: str | None
    status: Status
    errors: Problems | None
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    completion_window: Literal["24h"] = "24h"
    request_counts: dict[str, int]
    usage: dict[str, Any]
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None


@router.post("", openapi_extra=describe(NewBatch, BatchView))
async def create_batch(request: Request, caller: Authenticated) -> Response:
    """Answer each line of a file within a day, on the flex tier and at its price."""
    services, fields, now = services_of(request), await read_json(request, NewBatch), time.time()
    if fields.endpoint not in ENDPOINTS:
        raise InvalidInput(f"endpoint must be one of {', '.join(ENDPOINTS)}.", param="endpoint")
    expiry = fields.output_expires_after
    batch = Batch(
        id=new_id("batch"),
        tenant_id=caller.tenant.id,
        key_id=caller.key_id,
        endpoint=fields.endpoint,
        input_file_id=fields.input_file_id,
        metadata=fields.metadata,
        output_lifetime_s=expiry.seconds if expiry else limits.MAX_FILE_LIFETIME_S,
        created_at=now,
        expires_at=now + batches.WINDOW_S,
    )
    await services.database.write(batches.create, batch)
    services.queue.announce(batch.id)
    return json_response(_view(batch))


@router.get("", openapi_extra=describe(reply=Listing[BatchView]))
async def list_batches(
    request: Request,
    caller: Authenticated,
    after: After = "",
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_BATCHES)] = 20,
) -> Response:
    database = services_of(request).database
    found = await database.read(batches.page, caller.tenant.id, after, limit + 1)
    return listing_response([_view(batch) for batch in found], limit)


@router.get("/{id}", openapi_extra=describe(reply=BatchView))
async def retrieve_batch(request: Request, caller: Authenticated, id: str) -> Response:
    batch = await services_of(request).database.read(batches.get, caller.tenant.id, id)
    return json_response(_view(batch))


@router.post("/{id}/cancel", openapi_extra=describe(reply=BatchView))
async def cancel_batch(request: Request, caller: Authenticated, id: str) -> Response:
    """The lines that were answered keep their results. The others are free."""
    batch = await services_of(request).database.write(batches.cancel, caller.tenant.id, id)
    return json_response(_view(batch))


def _view(batch: Batch) -> BatchView:
    times: dict[str, Any] = {f"{status}_at": int(at) for status, at in batch.reached_at.items()}
    return BatchView(
        id=batch.id,
        endpoint=batch.endpoint,
        model=batch.model,
        status=batch.status,
        errors=Problems(batch.errors) if batch.errors else None,
        input_file_id=batch.input_file_id,
        output_file_id=batch.output_file_id,
        error_file_id=batch.error_file_id,
        request_counts={"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        usage={
            "input_tokens": batch.input_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.output_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.input_tokens + batch.output_tokens,
        },
        metadata=batch.metadata,
        created_at=int(batch.created_at),
        expires_at=int(batch.expires_at),
        **times,
    )
