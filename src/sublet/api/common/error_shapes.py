"""An error as each API writes it: as Anthropic does on its routes, and else as OpenAI does."""

import re
from typing import Any

from starlette.types import Scope

from sublet.errors import InsufficientQuota, SubletError

ANTHROPIC_PATH = re.compile(r"(?:/t/[^/]+)?(?:/v1)+/messages(?:/.*)?")
PAYMENT_REQUIRED = 402
ANTHROPIC_TYPES = {
    401: "authentication_error",
    PAYMENT_REQUIRED: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def is_anthropic(scope: Scope) -> bool:
    return ANTHROPIC_PATH.fullmatch(scope["path"]) is not None


def anthropic_status(error: SubletError) -> int:
    return PAYMENT_REQUIRED if isinstance(error, InsufficientQuota) else error.status


def anthropic_error(error: SubletError, request_id: str) -> dict[str, Any]:
    fields: dict[str, Any] = error.fields()
    fields["type"] = ANTHROPIC_TYPES.get(anthropic_status(error), "invalid_request_error")
    if error.code == "context_length_exceeded":  # agents shorten their history at these words
        fields["message"] = f"prompt is too long. {error.message}"
    if error.param == "thread":  # the SDK's tool loop then sends the whole history each time
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields, "request_id": request_id}
