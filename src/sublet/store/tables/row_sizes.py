"""What each tenant's rows take of its storage quota, so that no check has to add them up."""

from sqlalchemy import BigInteger, Column, String, Table

from sublet.store.tables.base import metadata

row_sizes = Table(
    "row_sizes",
    metadata,
    Column("tenant_id", String, primary_key=True),
    Column("kind", String, primary_key=True),  # "responses" or "records"
    Column("size_bytes", BigInteger, nullable=False),
)
