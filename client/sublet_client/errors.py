"""The failures that a user is told about, as the server raises them and the client again.

The attributes are those of OpenAI's error object. The message names the cause, and the cure
where there is one.
"""


class SubletError(Exception):
    status = 500
    type = "server_error"
    code = "internal_error"

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code or self.code
        self.retry_after_s = retry_after_s

    def fields(self) -> dict[str, str | None]:
        return {"message": self.message, "type": self.type, "param": self.param, "code": self.code}


class InvalidInput(SubletError):
    status, type, code = 400, "invalid_request_error", "invalid_value"


class Unauthorized(SubletError):
    status, type, code = 401, "invalid_request_error", "invalid_api_key"


class Forbidden(SubletError):
    status, type, code = 403, "invalid_request_error", "permission_denied"


class NotFound(SubletError):
    status, type, code = 404, "invalid_request_error", "not_found"


class Conflict(SubletError):
    status, type, code = 409, "invalid_request_error", "conflict"


class TooLarge(SubletError):
    status, type, code = 413, "invalid_request_error", "too_large"


class InsufficientQuota(SubletError):
    status, type, code = 429, "insufficient_quota", "insufficient_quota"


class Overloaded(SubletError):
    status, type, code = 429, "rate_limit_error", "rate_limit_exceeded"


class Unavailable(SubletError):
    status, code = 503, "service_unavailable"
