"""Tenants, their keys, and the audit log."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    String,
    Table,
)

from sublet.store.tables.base import Serial, metadata

tenants = Table(
    "tenants",
    metadata,
    Column("id", String, primary_key=True),
    Column("name", String, nullable=False, unique=True),
    Column("weight", Double, nullable=False),
    Column("max_tier", String, nullable=False),
    Column("max_keep_alive_s", Double, nullable=False),
    Column("max_isolated", Integer),
    Column("max_resident_bytes", BigInteger),
    Column("max_storage_bytes", BigInteger, nullable=False),
    Column("max_functions", Integer, nullable=False),
    Column("max_concurrency", Integer, nullable=False),
    Column("max_requests_per_minute", BigInteger, nullable=False),
    Column("max_tokens_per_minute", BigInteger, nullable=False),
    Column("s3_prefix", String),
    Column("status", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("purge_at", Double, index=True),  # of a deleted one, until its second pass
)

keys = Table(
    "keys",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant_id", ForeignKey("tenants.id"), nullable=False, index=True),
    Column("name", String, nullable=False),
    Column("digest", String, nullable=False, unique=True),
    Column("hint", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("scopes", JSON, nullable=False),
    Column("expires_at", Double),
    Column("previous_digest", String, index=True),  # of the secret that a rotation replaced
    Column("previous_expires_at", Double),
    Column("revoked_at", Double),
    Column("functions", JSON),  # the only names that it may use; null for all
)

audit_log = Table(
    "audit_log",
    metadata,
    Column("sequence", Serial, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("actor", String, nullable=False),
    Column("tenant_id", ForeignKey("tenants.id")),
    Column("action", String, nullable=False),
    Column("method", String, nullable=False),
    Column("path", String, nullable=False),
    Column("details", JSON, nullable=False),
    Column("outcome", String, nullable=False),
    Column("awaited_build", String, index=True),  # whose end will be the outcome
    Column("created_at", Double, nullable=False, index=True),
    Index("audit_log_of_tenant", "tenant_id", "sequence"),
)
