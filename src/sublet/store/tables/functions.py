"""Backbones, functions, their versions, and the artifacts that those use."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    String,
    Table,
    UniqueConstraint,
)

from sublet.store.tables.base import metadata

backbones = Table(
    "backbones",
    metadata,
    Column("id", String, primary_key=True),
    Column("name", String, nullable=False, unique=True),
    Column("source", String),  # a hub id; null for an upload
    Column("origin", String),  # the model that it is, if its source does not say
    Column("precision", String, nullable=False),
    Column("digest", String, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("architecture", String, nullable=False),  # JSON
    Column("text", String, nullable=False),  # JSON
    Column("vocab_size", Integer, nullable=False),
    Column("context_tokens", Integer, nullable=False),
    Column("input_picousd", BigInteger, nullable=False),
    Column("cached_picousd", BigInteger, nullable=False),
    Column("output_picousd", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("report", JSON),  # what quantising it lost
)

functions = Table(
    "functions",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant_id", ForeignKey("tenants.id"), nullable=False),
    Column("name", String, nullable=False),
    Column("live_version", Integer),  # null until one is promoted, and once all are deleted
    Column("last_version", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("split", JSON),  # percent of its calls, by version. It overrules the live one
    Column("keep_versions", Integer),
    UniqueConstraint("tenant_id", "name"),
)

versions = Table(
    "versions",
    metadata,
    Column("id", String, primary_key=True),
    Column("function_id", ForeignKey("functions.id"), nullable=False),
    Column("number", Integer, nullable=False),
    Column("previous_number", Integer),  # the version that it replaced, and rolls back to
    Column("kind", String, nullable=False),
    Column("backbone_id", ForeignKey("backbones.id"), index=True),  # a whole model may have none
    Column("source", String),
    Column("digest", String, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),  # the weights
    Column("storage_bytes", BigInteger, nullable=False),  # with a tokenizer of its own
    Column("text", String, nullable=False),  # JSON
    Column("tokenizer", String, nullable=False, index=True),  # the digest in `text`
    Column("vocab_size", Integer, nullable=False),
    Column("context_tokens", Integer, nullable=False),
    Column("dimensions", Integer),  # of an embedding
    Column("isolated", Boolean, nullable=False),
    Column("keep_alive_s", Double, nullable=False),
    Column("slo", JSON, nullable=False),
    Column("report", JSON),  # of a delta
    Column("options", JSON),  # what the tenant chose; null in older versions
    Column("declared", JSON),  # what its files said instead
    Column("hint", String),
    Column("labels", JSON),
    Column("deployed_by", String),  # a key's id, or "operator"
    Column("files_digest", String),
    Column("created_at", Double, nullable=False),
    UniqueConstraint("function_id", "number"),
)

artifacts = Table(
    "artifacts",
    metadata,
    Column("digest", String, primary_key=True),
    Column("claimed_at", Double, nullable=False),
)

artifact_uses = Table(
    "artifact_uses",
    metadata,
    Column("owner_id", String, primary_key=True),  # a build, then the backbone or version it made
    Column("digest", ForeignKey("artifacts.digest"), primary_key=True, index=True),
    Column("released_at", Double, index=True),
)
