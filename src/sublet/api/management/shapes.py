"""The request and reply shapes that several routes share."""

from collections.abc import Sequence
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from fastapi import Query, Response

from sublet import limits
from sublet.api.common.bodies import json_response
from sublet.deltas.presets import CompressionReport
from sublet.platform.jobs.jobs import Job
from sublet_client.names import NAME

# A JSON number is taken as the shortest decimal that gives it.
Money = str | int | float

After = Annotated[str, Query(description="The last name of the previous page")]
Limit = Annotated[int, Query(ge=1, le=limits.MAX_PAGE_ITEMS)]
DEFAULT_LIMIT = 100
AfterId = Annotated[str, Query(description="The last id of the previous page")]
Name = Annotated[str, msgspec.Meta(pattern=rf"^{NAME.pattern}$(?!\n)")]

Item = TypeVar("Item")


class Fields(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A request's body."""


class Page(msgspec.Struct, Generic[Item]):
    data: Sequence[Item]
    has_more: bool = False


class Deleted(msgspec.Struct):
    name: str
    deleted: bool = True


class BuildView(msgspec.Struct, kw_only=True):
    id: str
    name: str
    status: str  # queued, building, ready or failed
    stage: str | None
    progress: float  # within the stage
    error: dict[str, str | None] | None
    status_url: str
    created_at: int
    # Known once it is ready. The first four are null for a backbone.
    version: int | None = None
    kind: str | None = None
    task: str | None = None
    backbone: str | None = None
    size_bytes: int | None = None
    report: CompressionReport | None = None  # of a delta
    hint: str | None = None
    carried_over: list[str] = []  # the options that it took from the version before
    live: bool | None = None  # when the build ended
    unchanged: bool = False  # it was the live version again, so there is no new one
    removed: list[int] = []  # old versions, beyond those that its function keeps


def page_response(items: Sequence[Any], limit: int) -> Response:
    """`items` has one more than `limit` if another page follows."""
    return json_response(Page(items[:limit], len(items) > limit))


def build_response(job: Job, collection_path: str, status: int = 200) -> Response:
    view = build_view(job, collection_path)
    return json_response(view, status, {"location": view.status_url} if status == 202 else None)


def build_view(job: Job, collection_path: str) -> BuildView:
    return BuildView(
        id=job.id,
        name=job.subject,
        status=job.status,
        stage=job.stage,
        progress=job.progress,
        error=job.error,
        status_url=f"{collection_path}/{job.subject}/builds/{job.id}",
        created_at=int(job.created_at),
        **(job.result or {}),
    )
