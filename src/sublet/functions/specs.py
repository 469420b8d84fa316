"""What a build is asked to make. A spec is stored with its job, so it holds no secret."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from sublet.billing.money import Prices
from sublet.deltas.presets import Preset
from sublet.loader.weights import Precision
from sublet.models.spec import KvBits
from sublet_client.folders import Pooling, ProblemType

Kind = Literal["lora", "delta", "model", "embedding", "classifier"]
GRAPH_KINDS = ("embedding", "classifier")  # those that ONNX Runtime runs
TaskName = Literal["generate", "embed", "classify"]
Compression = Literal[Preset, "none"]


class BackboneSpec(msgspec.Struct, frozen=True, kw_only=True, tag="backbone/1"):
    name: str
    source: str | None  # a hub id; None for uploaded files
    origin: str | None = None
    precision: Precision
    kv_bits: KvBits = 16
    context_tokens: int | None
    prices: Prices


class FunctionSpec(msgspec.Struct, frozen=True, kw_only=True, tag="function/1"):
    tenant_id: str
    name: str
    source: str | None
    force: bool = False
    promote: bool | UnsetType = UNSET  # it is, unless this is False
    keep_versions: int | UnsetType | None = UNSET
    labels: dict[str, str] | UnsetType = UNSET
    deployed_by: str | UnsetType = UNSET
    # Changes to the live version's `Options`: UNSET keeps one, and None gives it its default.
    backbone: str | UnsetType | None = UNSET
    isolated: bool | UnsetType | None = UNSET
    keep_alive_s: float | UnsetType | None = UNSET
    slo: dict[str, float | bool | None] | UnsetType | None = UNSET  # each field likewise
    compression: Compression | UnsetType | None = UNSET
    max_kl: float | UnsetType | None = UNSET
    calibration: bool | UnsetType | None = UNSET
    pooling: Pooling | UnsetType | None = UNSET
    normalize: bool | UnsetType | None = UNSET
    problem_type: ProblemType | UnsetType | None = UNSET
    truncate_prompt_tokens: int | UnsetType | None = UNSET

    def given(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)  # which leaves out what is UNSET
        return fields


Spec = BackboneSpec | FunctionSpec


def task_of(dimensions: int | None, problem_type: ProblemType | None) -> TaskName:
    """Of a version, by the size of its vectors and by what its files declared."""
    return "generate" if dimensions is None else "classify" if problem_type else "embed"
