"""Tenants' files, and the batches of calls that they hold."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    String,
    Table,
    func,
    select,
)
from sqlalchemy.sql import ColumnElement

from sublet.store.tables.base import metadata
from sublet.store.tables.row_sizes import row_sizes

# No foreign key to the tenant: a row stays until its content has left the blob store.
files = Table(
    "files",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant_id", String, nullable=False),
    Column("name", String, nullable=False),
    Column("purpose", String, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("is_stored", Boolean, nullable=False),  # false while its content is on the way
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False, index=True),  # 0 once it is deleted
    Index(None, "tenant_id", "id"),
)

batches = Table(
    "batches",
    metadata,
    Column("id", String, primary_key=True),  # also its job's
    Column("tenant_id", String, nullable=False),
    Column("key_id", String, nullable=False),
    Column("endpoint", String, nullable=False),
    Column("input_file_id", String, nullable=False, index=True),
    Column("metadata", JSON),
    Column("output_lifetime_s", Integer, nullable=False),
    Column("status", String, nullable=False),
    Column("reached_at", JSON, nullable=False),  # by status
    Column("ending", String),  # the last status, once no more lines will be answered
    Column("errors", JSON, nullable=False),
    Column("model", String),
    Column("total", Integer, nullable=False),
    Column("completed", Integer, nullable=False),
    Column("failed", Integer, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("reasoning_tokens", BigInteger, nullable=False),
    Column("result_bytes", BigInteger, nullable=False),  # until they have become files
    Column("output_file_id", String),
    Column("error_file_id", String),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("finished_at", Double, index=True),
    Index(None, "tenant_id", "id"),
)

# Blobs of result lines. Those of an output file, end to end, are its content.
parts = Table(
    "parts",
    metadata,
    Column("id", String, primary_key=True),
    Column("owner_id", String, nullable=False, index=True),  # a batch, and then its output file
    Column("kind", String, nullable=False),
    Column("last_line", Integer, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("lines", JSON, nullable=False),  # of a loose one
    Column("discard_at", Double, index=True),  # null while it is in use
)

# Where schema 0001 kept results. Nothing is added to it any more.
results = Table(
    "batch_results",
    metadata,
    Column("batch_id", String, primary_key=True),
    Column("line", Integer, primary_key=True),
    Column("succeeded", Boolean, nullable=False),
    Column("content", LargeBinary, nullable=False),  # a line of the output or the error file
)


def stored_bytes(tenant_id: str) -> ColumnElement[int]:
    """What a tenant's files, results and rows take of its storage quota."""
    of_files, of_results, of_rows = (
        select(func.coalesce(func.sum(size), 0)).filter_by(tenant_id=tenant_id).scalar_subquery()
        for size in (files.c.size_bytes, batches.c.result_bytes, row_sizes.c.size_bytes)
    )
    return of_files + of_results + of_rows
