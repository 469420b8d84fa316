"""What the `model` of a tenant's request means."""

import functools
import re
from typing import Any

import msgspec
from sqlalchemy import Connection, Integer, bindparam, func, null, select

from sublet import limits
from sublet.billing.money import Prices
from sublet.errors import InvalidInput, NotFound
from sublet.functions import traffic
from sublet.functions.specs import GRAPH_KINDS, TaskName, task_of
from sublet.models.spec import Foreign
from sublet.models.version1 import decode_architecture
from sublet.protocol.requests import Target
from sublet.protocol.slo import Slo
from sublet.store.prepared import Prepared
from sublet.store.tables.functions import backbones, functions, versions
from sublet.text.config import TaskConfig, TextConfig
from sublet_client.names import NAME

REFERENCE = re.compile(rf"({NAME.pattern})(?:@([0-9]{{1,9}}))?")
OUTPUTS: dict[TaskName, tuple[str, str]] = {
    "generate": ("text", "/chat/completions or /completions"),
    "embed": ("embeddings", "/embeddings"),
    "classify": ("scores", "/classify, /rerank or /score"),
}

_SHARED = (
    backbones.c.digest.label("model"),
    backbones.c.text.label("backbone_text"),
    backbones.c.architecture,
    *backbones.c[Prices.__struct_fields__],
    backbones.c.name.label("backbone"),
)
_OF_BOTH = ("id", "text", "vocab_size", "context_tokens", "created_at")
_OF_VERSIONS = ("kind", "digest", "number", "dimensions", "isolated", "keep_alive_s", "slo")
_BACKBONE = Prepared(
    select(*_SHARED, *backbones.c[_OF_BOTH], *(null().label(name) for name in _OF_VERSIONS)).where(
        backbones.c.name == bindparam("name")
    )
)
_VERSION = Prepared(
    select(*_SHARED, *versions.c[(*_OF_BOTH, *_OF_VERSIONS, "function_id")], functions.c.split)
    .select_from(functions.join(versions).outerjoin(backbones))
    .where(
        functions.c.tenant_id == bindparam("tenant"),
        functions.c.name == bindparam("name"),
        versions.c.number
        == func.coalesce(bindparam("number", type_=Integer), functions.c.live_version),
    )
)


class Model(msgspec.Struct, frozen=True, kw_only=True):
    """All that a call needs to know about what it calls."""

    name: str  # of the function or backbone, without a version
    version: int | None  # None for a backbone
    backbone: str | None
    target: Target
    text: TextConfig
    backbone_text: TextConfig | None = None  # what the operator vouches for, unlike a tenant's own
    vocab_size: int
    context_tokens: int
    dimensions: int | None = None  # of its vectors, if it gives embeddings or scores
    prices: Prices
    slo: Slo = Slo()  # for calls that set none
    created_at: float

    @property
    def task(self) -> TaskName:
        return "generate" if self.dimensions is None else self.reading.name

    @property
    def reading(self) -> TaskConfig:
        """For one that does not generate."""
        return self.text.task or TaskConfig(name="embed")

    def check_task(self, *asked: TaskName) -> None:
        if self.task not in asked:
            (does, routes), lacks = OUTPUTS[self.task], OUTPUTS[asked[0]][0]
            message = f"The model {self.name!r} gives {does}. It gives no {lacks}. Call {routes}."
            raise InvalidInput(message, param="model")


class Listed(msgspec.Struct, frozen=True):
    name: str
    version: int | None  # None for a backbone
    backbone: str | None
    context_tokens: int
    created_at: float
    dimensions: int | None = None
    declared: dict[str, Any] | None = None

    @property
    def task(self) -> TaskName:
        return task_of(self.dimensions, (self.declared or {}).get("problem_type"))


def resolve(
    connection: Connection,
    tenant_id: str,
    model: str,
    max_keep_alive_s: float,
    whole_prices: Prices,
    user: str | None = None,
) -> Model:
    """A function, `function@version` or a backbone. A tenant's own name comes first.

    The `user` decides among the versions of a split. Without one, it is the live version.
    """
    if match := REFERENCE.fullmatch(model):
        name, number = match[1], int(match[2]) if match[2] else None
        values = {"tenant": tenant_id, "name": name, "number": number}
        row = _VERSION.first(connection, values)
        if row and row.split and user and number is None:
            chosen = traffic.choose(row.split, row.function_id, user)
            row = _VERSION.first(connection, values | {"number": chosen})
        elif row is None and number is None:
            row = _BACKBONE.first(connection, values)
        if row is not None:
            return _model(name, row, max_keep_alive_s, whole_prices)
    raise NotFound(
        f"The model {model[: 2 * limits.MAX_NAME_CHARS]!r} does not exist. "
        "GET /v1/models lists those that you can call.",
        param="model",
        code="model_not_found",
    )


def callable_models(connection: Connection, tenant_id: str) -> list[Listed]:
    """The backbones, then the tenant's functions, each in order of name."""
    shared = select(
        backbones.c.name,
        null(),
        backbones.c.name.label("backbone"),
        backbones.c.context_tokens,
        backbones.c.created_at,
    ).order_by(backbones.c.name)
    own = (
        select(
            functions.c.name,
            versions.c.number,
            backbones.c.name.label("backbone"),
            versions.c.context_tokens,
            *versions.c["created_at", "dimensions", "declared"],
        )
        .select_from(functions.join(versions).outerjoin(backbones))
        .where(functions.c.tenant_id == tenant_id, versions.c.number == functions.c.live_version)
        .order_by(functions.c.name)
    )
    rows = [*connection.execute(shared), *connection.execute(own)]
    return list({row[0]: Listed(*row) for row in rows}.values())


def tokenizers(connection: Connection) -> tuple[list[str], list[str]]:
    """The backbones' digests, and then the others, from the one that most versions share."""
    texts = connection.scalars(select(backbones.c.text).order_by(backbones.c.created_at))
    shared = list(dict.fromkeys(_decode_text(text).tokenizer for text in texts))
    others = select(versions.c.tokenizer).group_by(versions.c.tokenizer)
    ranked = connection.scalars(others.order_by(func.count().desc(), versions.c.tokenizer))
    return shared, [digest for digest in ranked if digest not in shared]


def _model(name: str, row: Any, max_keep_alive_s: float, whole_prices: Prices) -> Model:
    text = _decode_text(row.text).checked()
    keep_alive_s = limits.DEFAULT_KEEP_ALIVE_S if row.keep_alive_s is None else row.keep_alive_s
    is_whole = row.kind in ("model", *GRAPH_KINDS)
    backbone_text = _decode_text(row.backbone_text) if row.backbone else None
    shared = backbone_text.tokenizer if backbone_text and not is_whole else text.tokenizer
    prices = whole_prices
    if row.backbone:
        prices = Prices(row.input_picousd, row.cached_picousd, row.output_picousd)
    return Model(
        name=name,
        version=row.number,
        backbone=row.backbone,
        target=Target(
            id=row.id,
            model=row.digest if is_whole else row.model,
            variant=None if is_whole else row.digest,
            owns_model=is_whole,
            tokenizer=text.tokenizer,
            model_tokenizer=None if shared == text.tokenizer else shared,
            isolated=bool(row.isolated),
            keep_alive_s=min(keep_alive_s, max_keep_alive_s),
            needs_vllm=not is_whole and _is_foreign(row.architecture),
            embeds=row.kind in GRAPH_KINDS,
            has_head=text.task is not None and row.kind not in GRAPH_KINDS,
        ),
        text=text,
        backbone_text=backbone_text,
        vocab_size=row.vocab_size,
        context_tokens=row.context_tokens,
        dimensions=row.dimensions,
        prices=prices,
        slo=msgspec.convert(row.slo or {}, Slo),
        created_at=row.created_at,
    )


@functools.lru_cache(maxsize=32)
def _decode_text(stored: str) -> TextConfig:
    return msgspec.json.decode(stored, type=TextConfig)


@functools.lru_cache(maxsize=256)
def _is_foreign(stored: str) -> bool:
    return isinstance(decode_architecture(stored), Foreign)
