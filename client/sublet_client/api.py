"""What a training script needs of a server: to deploy, to promote, and to see what it has spent."""

import functools
import os
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypedDict, Unpack

from sublet_client import builds, credentials
from sublet_client.builds import Preset, Show
from sublet_client.folders import Pooling, ProblemType
from sublet_client.rest import RestClient, given, item_path

FUNCTIONS = "/v1/functions"


class Slo(TypedDict, total=False):
    ttft_ms: float | None
    tbt_ms: float | None
    deadline_ms: float | None
    strict: bool | None


class DeployOptions(TypedDict, total=False):
    """One that is left out carries over from the live version. None gives it its default."""

    backbone: str | None
    isolated: bool | None
    keep_alive_s: float | None
    keep_versions: int | None
    slo: Slo | None
    compression: Preset | Literal["none"] | None
    max_kl: float | None
    calibration: str | os.PathLike[str] | None
    pooling: Pooling | None
    normalize: bool | None
    problem_type: ProblemType | None
    truncate_prompt_tokens: int | None


class Deployment(NamedTuple):
    name: str
    version: int
    kind: str
    backbone: str | None
    size_bytes: int
    live: bool
    unchanged: bool  # the live version had these files and options, so there is no new one
    hint: str | None

    @property
    def model(self) -> str:
        """What a call gives as its `model` to reach this very version."""
        return f"{self.name}@{self.version}"


class Usage(NamedTuple):
    """Amounts are in USD."""

    requests: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    cost: Decimal
    refunded: Decimal
    balance: Decimal


class Client:
    """A tenant's. What is not given is found as the `sublet` command finds it."""

    def __init__(self, url: str | None = None, key: str | None = None) -> None:
        login = credentials.for_tenant(url, key)
        self.url, self.key = login
        self._server = RestClient(login)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.http.close()

    @functools.cached_property
    def base_url(self) -> str:
        """Where OpenAI's clients call this tenant's models."""
        return str(self._server.get("/v1/account")["base_url"])

    def deploy(
        self,
        source: str | os.PathLike[str],
        name: str,
        *,
        promote: bool = True,
        force: bool = False,
        labels: Mapping[str, str] | None = None,
        hf_token: str | None = None,
        on_progress: Show = lambda stage, done: None,
        **options: Unpack[DeployOptions],
    ) -> Deployment:
        """Make a new version from a folder, a hub id or an s3:// prefix, and wait for its build.

        A path is always a folder, even where its text could be a hub id.
        """
        fields: dict[str, Any] = given(name=name, labels=dict(labels) if labels else None)
        fields |= given(promote=None if promote else False, force=force or None)
        fields |= dict.fromkeys(options) | given(**options)
        calibration = Path(fields.pop("calibration")) if fields.get("calibration") else None
        source = source if isinstance(source, str) else str(Path(source).absolute())
        built = builds.build(
            self._server, FUNCTIONS, source, fields, on_progress, hf_token, calibration
        )
        return Deployment(*(built[field] for field in Deployment._fields))

    def promote(self, name: str, version: int) -> None:
        """Make a version the live one, with all the traffic."""
        path = f"{item_path(FUNCTIONS, name)}/promote"
        self._server.call("POST", path, json={"version": version})

    def usage(
        self,
        *,
        start: date | None = None,
        end: date | None = None,
        model: str | None = None,
        key_id: str | None = None,
        tier: Literal["priority", "default", "flex"] | None = None,
        user: str | None = None,
    ) -> Usage:
        """Totals from the day `start` to the day `end`, in UTC and both included."""
        totals = self._server.get(
            "/v1/usage", start=start, end=end, model=model, key=key_id, tier=tier, user=user
        )
        totals |= {field: Decimal(totals[field]) for field in ("cost", "refunded", "balance")}
        return Usage(*(totals[field] for field in Usage._fields))
