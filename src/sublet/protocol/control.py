"""What a gateway or a job asks of a worker outside a session, and the replies."""

from typing import Literal

import msgspec

from sublet.protocol.slo import Tier

State = Literal["cold", "loading", "warm"]
# A "parked" pass gave way to `priority` calls. Its tokens count in the "pass" that ends it.
EventKind = Literal["pass", "parked", "preemption", "cold_start"]


class Release(msgspec.Struct, frozen=True):
    """These targets were deleted: free them once their running requests end."""

    targets: list[str]
    tenant: str | None = None  # deleted too, with all that is cached for it


class Drain(msgspec.Struct, frozen=True):
    is_draining: bool


class Profile(msgspec.Struct, frozen=True):
    """Time this model's passes when the device is idle, unless that is known already."""

    model: str


class Reserve(msgspec.Struct, frozen=True):
    """Lend this much of the memory budget to a job, from the reply until the stream ends."""

    size_bytes: int


class StatusQuery(msgspec.Struct, frozen=True):
    targets: list[str] | None = None  # whose instances to list; None for all


class InstanceStatus(msgspec.Struct, frozen=True):
    tenant: str
    target: str
    state: State
    requests: int
    pid: int | None = None  # of an isolated instance


class DeviceProfile(msgspec.Struct, frozen=True, omit_defaults=True):
    """A model's measured costs on a device. A worker keeps it as a file, which is JSON."""

    format: int
    costs: dict[str, float]  # as in `latency.Costs`
    device: str | None = None
    memory_bytes: int | None = None
    model_bytes: int | None = None
    block_bytes: int | None = None
    expert_share: float | None = None


class Status(msgspec.Struct, frozen=True, kw_only=True):
    device: str
    isa: str
    threads: int
    kernels: list[str]  # that the products really run on
    memory_bytes: int
    resident_bytes: int  # weights, tokenizers and isolated processes
    preloaded_bytes: int  # the part of that which no instance uses
    reserved_bytes: int  # lent to jobs, and to a long queue's prompts
    kv_bytes: int
    swap_bytes: int  # KV in the lower tier
    waiting: int
    running: int
    counters: dict[str, int]  # since the worker started: steps, loads, preemptions and the like
    instances: list[InstanceStatus]  # a target that is not listed is cold
    latency_error: float | None  # the mean relative error of recent steps' predicted times
    length_coverage: float | None  # the share of recent answers within their predicted bound
    device_s: dict[str, float]  # by tenant id
    load: float = 0.0  # as in its reports
    profiles: dict[str, DeviceProfile] = {}  # by the digest of each model that it has run
    largest_message_bytes: int = 0  # of any session, in either direction
    is_draining: bool = False


class TimelineQuery(msgspec.Struct, frozen=True):
    after: str  # an earlier reply's cursor, or nothing
    limit: int


class TimelineWork(msgspec.Struct, array_like=True, gc=False):
    """The part that one instance's requests of one tier had in an event."""

    tenant: str
    target: str
    tier: Tier
    requests: int = 0
    input_tokens: int = 0  # of prompts, and those computed again after a preemption
    output_tokens: int = 0


class TimelineEvent(msgspec.Struct, frozen=True, array_like=True, gc=False):
    kind: EventKind
    start_s: float
    end_s: float
    work: tuple[TimelineWork, ...]


class TimelinePage(msgspec.Struct, frozen=True, kw_only=True):
    """A stretch of a worker's timeline, in the order that its events ended."""

    events: list[TimelineEvent]
    has_more: bool
    cursor: str
    missed: bool  # some that followed the query's cursor are gone
    now_s: float
    epoch_s: float  # to add to these times, for Unix time
