"""What a gateway sends a worker in a session.

An input is a prompt with all that its choices share. It is encoded once, travels once in a
message, and is kept once by a worker. Each choice is a request of its own, with a small offer.
"""

from array import array
from collections.abc import Iterable

import msgspec

from sublet import limits
from sublet.protocol.sampling import Restrictions, Sampling
from sublet.protocol.slo import Slo, Tier, Workflow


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
    has_head: bool = False  # it is a decoder that gives vectors, and no text

    @property
    def tokenizers(self) -> list[str]:
        """Its own, and then its backbone's if that is another."""
        return [self.tokenizer, *filter(None, [self.model_tokenizer])]

    @property
    def artifacts(self) -> list[str]:
        return [self.model, *filter(None, [self.variant]), *self.tokenizers]


class BaseInput(msgspec.Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    tenant: Tenant
    target: Target
    prompt: bytes  # see `pack_tokens`
    tier: Tier = "default"
    slo: Slo = Slo()
    workflow: Workflow | None = None

    @property
    def tokens(self) -> memoryview:
        return memoryview(self.prompt).cast("I")


class Generate(BaseInput, frozen=True, kw_only=True):
    max_tokens: int  # 0 only scores the prompt
    open_ended: bool = False  # the caller set no limit, so stop where memory does
    max_text_bytes: int = limits.MAX_ANSWER_BYTES  # as JSON
    sampling: Sampling = Sampling()
    restrictions: Restrictions | None = None
    end_tokens: list[int] = []  # the model's, which a grammar allows once it is satisfied
    end_texts: list[str] = []  # a template's end of a turn, where that is no token
    stop_tokens: list[int] = []  # the caller's, like the next
    stop: list[str] = []
    includes_stop: bool = False  # the text ends with the one of those that ended it
    continues_text: bool = True  # False for an answer that starts a message of its own
    top_logprobs: int | None = None  # None for no log-probabilities at all
    score_prompt: bool = False
    grammar: str | None = None  # in llguidance's form: the answer must match it
    # Which special tokens are spelled in the text. None for a fine-tune's own tags alone.
    skip_special_tokens: bool | None = None
    markers: list[int] = []  # always spelled, as they divide an answer: a tool call's, a thought's
    framing: list[str] = []  # never a tag, though a fine-tune added them: its padding and the like


class Embed(BaseInput, frozen=True, kw_only=True):
    lengths: list[int]  # of the texts that `prompt` joins. A decoder takes one
    typed_from: list[int | None] = []  # for each, where its tokens have the type 1
    pooled_from: list[int] = []  # for each text, the first position that counts


Input = Generate | Embed


class Offer(msgspec.Struct, frozen=True, omit_defaults=True):
    """One choice of an input, as it is offered to one worker."""

    id: str
    choice: int = 0
    generated: list[int] = []  # already delivered: rebuilt here, not sent or billed again
    waited_s: float = 0.0  # since the gateway first had it: its SLO counts from then
    may_decline: bool = False  # these two as in `router.Candidate`
    may_evict: bool = False
    is_suspect: bool = False  # of crashing a worker, so it is to be tried alone


class Add(msgspec.Struct, tag=True, omit_defaults=True):
    input_id: str
    input: msgspec.Raw  # an `Input`, which a worker that has it already does not decode again
    offers: list[Offer]
    trace_parent: str | None = None  # W3C's, if the gateway records this call


class Abort(msgspec.Struct, frozen=True, tag=True):
    """The request still gets its `Finish`, which counts the work done."""

    id: str


class Recall(msgspec.Struct, frozen=True, tag=True):
    """Another worker has room. If the request is still only queued, it is declined after all."""

    id: str


Command = Add | Abort | Recall


def pack_tokens(tokens: Iterable[int]) -> bytes:
    """Four bytes each, where a list takes nine times that."""
    return array("I", tokens).tobytes()


def encode_input(input: Input) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(input))


def decode_input(encoded: msgspec.Raw) -> Input:
    input: Input = _DECODER.decode(encoded)
    return input


_DECODER = msgspec.msgpack.Decoder(Input)
