"""Store what a version chose, what model a backbone is, and the build that an action awaits."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"
floor = "0002"


def upgrade() -> None:
    op.add_column("audit_log", sa.Column("awaited_build", sa.String(), nullable=True))
    op.create_index(
        op.f("audit_log_awaited_build_index"), "audit_log", ["awaited_build"], unique=False
    )
    op.add_column("backbones", sa.Column("origin", sa.String(), nullable=True))
    op.add_column("versions", sa.Column("options", sa.JSON(), nullable=True))
    op.add_column("versions", sa.Column("declared", sa.JSON(), nullable=True))
    op.add_column("versions", sa.Column("hint", sa.String(), nullable=True))
