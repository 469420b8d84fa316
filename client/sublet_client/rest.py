"""Calls to the REST API, with its refusals raised as the errors that they were."""

import contextlib
import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from sublet_client import credentials, errors, limits
from sublet_client.credentials import Credentials
from sublet_client.errors import InvalidInput, SubletError, Unavailable
from sublet_client.names import check_name

if TYPE_CHECKING:
    import httpx

CONNECT_TIMEOUT_S = 10.0
TIMEOUT_S = 600.0  # syncing a large upload or verifying a large ledger takes a while
LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
# The most general of each type comes first.
REFUSALS = (
    *(SubletError, Unavailable, InvalidInput, errors.Unauthorized, errors.Forbidden),
    *(
        errors.NotFound,
        errors.Conflict,
        errors.TooLarge,
        errors.InsufficientQuota,
        errors.Overloaded,
    ),
)


class RestClient:
    def __init__(self, login: Credentials) -> None:
        import httpx  # alone, it would use up the time that `sublet --help` has

        if not (login.key.isascii() and login.key.isprintable()):
            raise InvalidInput("The key has characters that no key has. Copy it again.")
        self.url = login.url
        try:
            self.http = httpx.Client(
                base_url=login.url,
                headers={"Authorization": f"Bearer {login.key}"},
                timeout=httpx.Timeout(TIMEOUT_S, connect=CONNECT_TIMEOUT_S),
                trust_env=urlsplit(login.url).hostname not in LOOPBACK_HOSTS,  # no proxy
            )
        except (httpx.InvalidURL, ValueError) as error:
            raise InvalidInput(f"{login.url!r} is not a server's URL: {error}.") from None

    def call(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        """The reply's JSON object. `options` are those of `httpx.request`."""
        with self._response(method, path, **options) as response:
            return dict(json.loads(response.read()))

    def download(self, path: str, **query: object) -> bytes:
        with self._response("GET", path, params=given(**query)) as response:
            return response.read()

    @contextlib.contextmanager
    def stream(
        self, path: str, body: dict[str, Any]
    ) -> Iterator[tuple[str, Iterator[dict[str, Any]]]]:
        """The request's id, and its events. Leaving the block stops the call."""
        with self._response("POST", path, json=body) as response:
            yield response.headers["x-request-id"], _events(response.iter_bytes())

    def get(self, path: str, **query: object) -> dict[str, Any]:
        return self.call("GET", path, params=given(**query))

    def items(self, path: str, by: str = "name", **query: object) -> Iterator[dict[str, Any]]:
        """Every item of a list that comes in pages. `after` takes the field `by`."""
        page = self.get(path, limit=limits.MAX_PAGE_ITEMS, **query)
        yield from page["data"]
        while page["has_more"]:
            page = self.get(path, limit=limits.MAX_PAGE_ITEMS, after=page["data"][-1][by], **query)
            yield from page["data"]

    @contextlib.contextmanager
    def _response(self, method: str, path: str, **options: Any) -> Iterator["httpx.Response"]:
        """A successful one, still unread. What goes wrong in reading it is explained too."""
        import httpx

        try:
            with self.http.stream(method, path, **options) as response:
                try:
                    if not response.is_success:
                        raise refusal(json.loads(response.read())["error"], response)
                    yield response
                except (ValueError, KeyError, TypeError):
                    raise Unavailable(
                        f"{self.url} answered HTTP {response.status_code}, and not as Sublet does."
                    ) from None
        except httpx.RequestError as error:
            raise Unavailable(
                f"No answer from {self.url}: {error}. Is `sublet serve` running there?"
            ) from None


def as_tenant() -> RestClient:
    return RestClient(credentials.for_tenant())


def as_operator() -> RestClient:
    return RestClient(credentials.for_operator())


def account_of(tenant: str | None) -> tuple[RestClient, str]:
    """Whom to ask as, and the path that a tenant's routes begin with: your own, or this one's."""
    if tenant is None:
        return as_tenant(), "/v1"
    return as_operator(), item_path("/admin/tenants", tenant)


def refusal(error: dict[str, Any], response: "httpx.Response | None" = None) -> SubletError:
    """A failed build, or an error in a stream, has no response of its own. Its type must do."""
    kinds = [kind for kind in REFUSALS if kind.type == error.get("type")]
    if response:
        kinds = [kind for kind in kinds if kind.status == response.status_code]
    named = [kind for kind in kinds if kind.code == error["code"]]
    wait = response.headers.get("retry-after", "") if response else ""
    return (named or kinds or [SubletError])[0](
        error["message"],
        param=error["param"],
        code=error["code"],
        retry_after_s=int(wait) if wait.isdecimal() else None,
    )


def item_path(collection: str, name: str) -> str:
    """A name such as `..` or `a/b` must not lead to another route."""
    check_name(name)
    return f"{collection}/{name}"


def once(id: str | None) -> dict[str, bytes]:
    """The headers by which a repeat with the same `id` changes nothing."""
    if id is None:
        return {}
    if not id or id != id.strip() or not id.isprintable():
        raise InvalidInput(f"--id must be printable text with no space at an end, not {id!r}.")
    return {"Idempotency-Key": id.encode()}


def given(**fields: object) -> dict[str, Any]:
    """Without the options that the user left out, so that the server's defaults hold."""
    for name, value in fields.items():
        if isinstance(value, float) and not math.isfinite(value):  # JSON has no such number
            raise InvalidInput(f"{name} must be a finite number.")
    return {name: value for name, value in fields.items() if value is not None}


def _events(pieces: Iterator[bytes]) -> Iterator[dict[str, Any]]:
    """Not by httpx's `iter_lines`, which also ends a line at characters that a model may write."""
    rest = b""
    for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if data == b"[DONE]":
                return
            event = json.loads(data)
            if "error" in event:
                raise refusal(event["error"])
            yield event
    raise Unavailable("The answer broke off before its end.")
