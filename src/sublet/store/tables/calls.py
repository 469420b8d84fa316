"""The record of calls, and the workers that are to get none."""

from sqlalchemy import JSON, Boolean, Column, Double, Index, Integer, String, Table

from sublet.store.tables.base import metadata

# Tokens and money are the ledger's, under the same id.
calls = Table(
    "calls",
    metadata,
    Column("id", String, primary_key=True),  # in order of arrival
    Column("tenant_id", String, nullable=False),  # empty if its key was nobody's
    Column("created_at", Double, nullable=False),
    Column("route", String, nullable=False),
    Column("key_id", String),
    Column("model", String),
    Column("version", Integer),
    Column("tier", String),
    Column("user", String),
    Column("metadata", JSON),
    Column("status", Integer, nullable=False),
    Column("outcome", String, nullable=False),
    Column("error_code", String),
    Column("finish_reason", String),
    Column("worker", String),
    Column("failovers", Integer, nullable=False),
    Column("cold", Boolean),
    Column("queue_ms", Double),
    Column("load_ms", Double),
    Column("prefill_ms", Double),
    Column("ttft_ms", Double),
    Column("total_ms", Double, nullable=False),
    Column("slo_met", Boolean),
    Index(None, "tenant_id", "id"),
    Index(None, "tenant_id", "outcome", "id"),
)

drained_workers = Table("drained_workers", metadata, Column("name", String, primary_key=True))
