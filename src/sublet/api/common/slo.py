"""An SLO and a workflow as a body gives them."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from sublet import limits

Milliseconds = Annotated[float, Meta(ge=limits.MIN_SLO_MS, le=limits.MAX_SLO_MS)]


class SloFields(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    ttft_ms: Milliseconds | None = None
    tbt_ms: Milliseconds | None = None
    deadline_ms: Milliseconds | None = None
    strict: bool | None = None

    def chosen(self) -> dict[str, Any]:
        values = msgspec.structs.asdict(self)
        return {name: value for name, value in values.items() if value is not None}


class WorkflowFields(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    id: Annotated[str, Meta(min_length=1, max_length=limits.MAX_WORKFLOW_ID_CHARS)]
    deadline_ms: Milliseconds
