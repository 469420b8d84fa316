"""What is known of one call. Each part that handles the call adds to it. It holds no text."""

import json
import time
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from sublet import limits
from sublet.billing.usage import Usage
from sublet.errors import SubletError
from sublet.functions.routing import REFERENCE
from sublet.platform.observability.logs import without_keys
from sublet.platform.tenants.keys import Caller

Outcome = Literal["completed", "cancelled", "refused", "failed"]
CLIENT_LEFT = 499  # nginx's status for a request that was closed before its answer


class CallRecord(msgspec.Struct):
    id: str
    route: str
    created_at: float = msgspec.field(default_factory=time.time)
    tenant_id: str = ""
    key_id: str | None = None
    model: str | None = None
    version: int | None = None
    tier: str | None = None
    user: str | None = None
    metadata: dict[str, str] | None = None
    status: int = 200
    outcome: Outcome = "completed"
    error_code: str | None = None
    finish_reason: str | None = None
    worker: str | None = None
    failovers: int = 0
    cold: bool | None = None
    queue_ms: float | None = None
    load_ms: float | None = None
    prefill_ms: float | None = None
    ttft_ms: float | None = None
    total_ms: float = 0.0
    slo_met: bool | None = None
    # These are not stored.
    tenant: str = ""
    backbone: str | None = None  # None until the model is found, and empty if that has none
    usage: Usage | None = None
    low_credit_picousd: int | None = None  # what is left, if that is little
    began_s: float = msgspec.field(default_factory=time.monotonic)

    def identify(self, caller: Caller) -> None:
        self.tenant_id, self.tenant = caller.tenant.id, caller.tenant.name
        self.key_id = caller.key_id

    def read(self, body: Mapping[str, Any]) -> None:
        """Of a body that may yet be refused. No call is refused for what is left out here."""
        model, user = body.get("model"), body.get("user") or body.get("safety_identifier")
        if isinstance(model, str) and (named := REFERENCE.fullmatch(model)):
            self.model, self.version = without_keys(named[1]), int(named[2] or 0) or None
        self.user = _text(user)[: limits.MAX_USER_CHARS] or None
        if isinstance(pairs := body.get("metadata"), dict):
            self.metadata = _fitting(pairs) or None

    def fail(self, error: SubletError) -> None:
        if error.code == "model_not_found":  # so what was sent as its name could be any text
            self.model = self.version = None
        if self.status != CLIENT_LEFT:
            self.error_code = error.code
            if self.outcome != "cancelled":
                self.outcome = "refused" if error.status < 500 else "failed"


def _text(value: object) -> str:
    """PostgreSQL can store no NUL."""
    if isinstance(value, str):
        return value.replace("\0", "\ufffd")
    return msgspec.json.encode(value).decode() if isinstance(value, int | float) else ""


def _fitting(pairs: dict[str, Any]) -> dict[str, str]:
    kept, room = dict[str, str](), limits.MAX_KEPT_METADATA_BYTES
    for key, value in list(pairs.items())[: limits.MAX_METADATA_PAIRS]:
        pair = {_text(key[: room + 1]): (text := _text(value)[: room + 1])}
        if text and (size_bytes := len(json.dumps(pair))) <= room:  # as the database writes it
            kept |= pair
            room -= size_bytes
    return kept
