"""Keep batches' results in the blob store, and count rows in the storage quota."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"
floor = "0002"  # older code would not see the parts, and would run their lines again


def upgrade() -> None:
    op.create_table(
        "parts",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("owner_id", sa.String(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("last_line", sa.Integer(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("lines", sa.JSON(), nullable=False),
        sa.Column("discard_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("parts_pk")),
    )
    op.create_index(op.f("parts_discard_at_index"), "parts", ["discard_at"], unique=False)
    op.create_index(op.f("parts_owner_id_index"), "parts", ["owner_id"], unique=False)
    op.create_table(
        "row_sizes",
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("tenant_id", "kind", name=op.f("row_sizes_pk")),
    )
    op.execute(
        "INSERT INTO row_sizes SELECT tenant_id, 'responses', sum(length(reply) + length(items)) "
        "FROM responses GROUP BY tenant_id"
    )
