"""What a gateway and a worker say to each other: MessagePack over gRPC.

A gateway keeps one `Session` stream open to each worker, and all its requests share it. The
worker sends at most one message a step, with the outputs of every request. A message costs
Python's gRPC as much as a few layers of a small model, so a stream for each request would take a
good part of a busy device. Between them come its reports. When the stream ends, the worker
drops its requests, and the gateway sends them elsewhere with the tokens that it has.
"""

from typing import Literal

import msgspec

from sublet import errors
from sublet.protocol.sampling import Logprobs, Sampling
from sublet.protocol.slo import Slo, Tier, Workflow

SERVICE = "sublet.Worker"
# Both ends skip fields that they do not know. Raise this when that would give a wrong answer.
VERSION = 1
QUERY_TIMEOUT_S = 5.0
PROFILE_WAIT_S = 20.0  # a busy worker gets to it later
MAX_MESSAGE_BYTES = 256 << 20
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # So that either end notices within seconds when the other's machine has vanished.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]

State = Literal["cold", "loading", "warm"]
Reason = Literal["stop", "length", "cancelled", "error"]
# A "parked" pass gave way to `priority` calls. Its tokens count in the "pass" that ends it.
EventKind = Literal["pass", "parked", "preemption", "cold_start"]


class Tenant(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    weight: float = 1.0
    max_isolated: int | None = None  # instances at once
    max_resident_bytes: int | None = None  # its own weights and processes; backbones are free


class Target(msgspec.Struct, frozen=True, kw_only=True):
    """A version of a function, or a bare backbone. The three artifacts are given by digest."""

    id: str  # never reused for other weights or settings
    model: str
    variant: str | None = None
    tokenizer: str
    model_tokenizer: str | None = None  # the backbone's, if the version has another
    owns_model: bool = False  # the model is the tenant's own, not a shared backbone
    isolated: bool = False
    keep_alive_s: float
    needs_vllm: bool = False  # the model is a checkpoint that our engine cannot run
    embeds: bool = False  # the model is an ONNX graph, which gives vectors


class Generate(msgspec.Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    """One choice of one prompt."""

    id: str
    tenant: Tenant
    target: Target
    prompt: list[int]
    text_tokens: list[int] = []  # to embed: the lengths of the texts that `prompt` joins
    max_tokens: int  # counts `generated` too; 0 only scores the prompt
    open_ended: bool = False  # the caller set no limit, so stop where memory does
    generated: list[int] = []  # already delivered: rebuilt here, not sent or billed again
    sampling: Sampling = Sampling()
    choice: int = 0
    end_tokens: list[int] = []
    stop: list[str] = []
    continues_text: bool = True  # False for a chat answer, which starts a text of its own
    top_logprobs: int | None = None  # None for no scores at all
    score_prompt: bool = False
    tier: Tier = "default"
    slo: Slo = Slo()
    workflow: Workflow | None = None
    grammar: str | None = None  # in llguidance's form: the answer must match it
    markers: list[int] = []  # control tokens that are spelled in the text, such as a tool call's
    waited_s: float = 0.0  # since the gateway first had it: its SLO counts from then
    may_decline: bool = False  # these two as in `placement.Offer`
    may_evict: bool = False
    is_suspect: bool = False  # of crashing a worker, so it is to be tried alone
    trace_parent: str | None = None  # W3C's, if the gateway records this call


class Cancel(msgspec.Struct, frozen=True, tag=True):
    """The request still gets its `Finish`, which counts the work done."""

    id: str


class Start(msgspec.Struct, frozen=True):
    cold: bool
    queue_ms: float
    load_ms: float
    prefill_ms: float


class Failure(msgspec.Struct, frozen=True):
    kind: str  # a class in sublet.errors
    message: str
    code: str
    retry_after_s: float | None = None

    @classmethod
    def of(cls, error: errors.SubletError) -> "Failure":
        return cls(type(error).__name__, error.message, error.code, error.retry_after_s)

    def error(self) -> errors.SubletError:
        kind: type[errors.SubletError] = getattr(errors, self.kind, errors.SubletError)
        return kind(self.message, code=self.code, retry_after_s=self.retry_after_s)


class Finish(msgspec.Struct, frozen=True):
    reason: Reason
    input_tokens: int = 0  # of the prompt, as far as work got; includes the cached ones
    cached_tokens: int = 0
    output_tokens: int = 0  # in this worker's outputs; includes an end token or a stop string
    failure: Failure | None = None  # when the reason is "error"
    slo_met: bool = False


class Output(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What one step did for one request. The first has `start`, unless work never began."""

    id: str
    start: Start | None = None
    prompt_scores: list[Logprobs] = []  # with `start`: for each prompt token but the first
    token: int | None = None
    score: Logprobs | None = None
    text_offset: int = 0  # characters of the answer before this token's own
    text: str = ""  # what became final: never part of a character or of a stop string
    vectors: bytes = b""  # float32, a row for each text to embed
    finish: Finish | None = None
    # For the bill, in case this worker never sends a `Finish`:
    cached_tokens: int = 0  # with `start`
    is_late: bool = False
    # Each of these comes with nothing else:
    harm_s: float | None = None  # declined or sent away. What it would have cost to keep it
    on_trial: bool = False  # it runs alone from now on


class LoadReport(msgspec.Struct, kw_only=True):
    """What a worker tells its gateways whenever it has changed."""

    device: str
    requests: int = 0
    load: float = 0.0  # at 1, its waiting prompts and a step for everybody take a token's SLO
    spare: int = 0  # further requests that it could take with little slowing of the others
    places: int = 1 << 30  # and that it could run at all, rather than queue
    models: dict[str, int] = {}  # those in memory, with their requests
    is_draining: bool = False

    @property
    def is_full(self) -> bool:
        return self.places <= 0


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


class Status(msgspec.Struct, frozen=True, kw_only=True):
    device: str
    isa: str
    threads: int
    kernels: list[str]  # that the products really run on
    memory_bytes: int
    resident_bytes: int  # weights, tokenizers and isolated processes
    preloaded_bytes: int  # the part of that which no instance uses
    reserved_bytes: int  # lent to jobs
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
    is_draining: bool = False


class EventsQuery(msgspec.Struct, frozen=True):
    after: str  # an earlier reply's cursor, or nothing
    limit: int


class Work(msgspec.Struct, array_like=True, gc=False):
    """The part that one instance's requests of one tier had in an event."""

    tenant: str
    target: str
    tier: Tier
    requests: int = 0
    input_tokens: int = 0  # of prompts, and those computed again after a preemption
    output_tokens: int = 0


class Event(msgspec.Struct, frozen=True, array_like=True, gc=False):
    kind: EventKind
    start_s: float
    end_s: float
    work: tuple[Work, ...]


class Events(msgspec.Struct, frozen=True, kw_only=True):
    """A stretch of a worker's timeline, in the order that its events ended."""

    events: list[Event]
    has_more: bool
    cursor: str
    missed: bool  # some that followed the query's cursor are gone
    now_s: float
    epoch_s: float  # to add to these times, for Unix time


Command = Generate | Cancel
Message = list[Output] | LoadReport
