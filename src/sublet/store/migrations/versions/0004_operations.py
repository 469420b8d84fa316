"""Add splits, labels, keys' functions, the record of calls, reversals and drains."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"
floor = "0002"

GUARDS = {
    "sqlite": [
        "DROP TRIGGER entries_have_known_sides",
        "CREATE TRIGGER entries_have_known_sides BEFORE INSERT ON entries WHEN NOT (NEW.kind "
        "= 'credit' AND NEW.debit_account = 'funding' AND NEW.credit_account = 'wallet' OR "
        "NEW.kind = 'charge' AND NEW.debit_account = 'wallet' AND NEW.credit_account = "
        "'revenue' OR NEW.kind = 'refund' AND NEW.debit_account = 'revenue' AND "
        "NEW.credit_account = 'wallet' OR NEW.kind = 'reversal' AND NEW.debit_account = "
        "'wallet' AND NEW.credit_account = 'funding') BEGIN SELECT RAISE(ABORT, 'an entry is "
        "a credit, a charge, a refund or a reversal'); END",
        "CREATE TRIGGER reversals_fit_their_credits BEFORE INSERT ON entries WHEN NEW.kind = "
        "'reversal' AND NOT EXISTS (SELECT 1 FROM entries AS credit WHERE id = NEW.credit_id "
        "AND kind = 'credit' AND tenant_id = NEW.tenant_id AND amount_picousd - "
        "NEW.amount_picousd >= (SELECT coalesce(sum(amount_picousd), 0) FROM entries WHERE "
        "tenant_id = NEW.tenant_id AND kind != 'charge' AND credit_id = NEW.credit_id)) BEGIN"
        " SELECT RAISE(ABORT, 'a reversal needs a credit that covers it'); END",
    ],
    "postgresql": [
        "DROP FUNCTION entries_have_known_sides CASCADE",
        "CREATE FUNCTION entries_have_known_sides() RETURNS trigger LANGUAGE plpgsql AS $$ "
        "BEGIN IF NOT (NEW.kind = 'credit' AND NEW.debit_account = 'funding' AND "
        "NEW.credit_account = 'wallet' OR NEW.kind = 'charge' AND NEW.debit_account = "
        "'wallet' AND NEW.credit_account = 'revenue' OR NEW.kind = 'refund' AND "
        "NEW.debit_account = 'revenue' AND NEW.credit_account = 'wallet' OR NEW.kind = "
        "'reversal' AND NEW.debit_account = 'wallet' AND NEW.credit_account = 'funding') THEN"
        " RAISE integrity_constraint_violation USING MESSAGE = 'an entry is a credit, a "
        "charge, a refund or a reversal'; END IF; RETURN NEW; END $$",
        "CREATE TRIGGER entries_have_known_sides BEFORE INSERT ON entries FOR EACH ROW "
        "EXECUTE FUNCTION entries_have_known_sides()",
        "CREATE FUNCTION reversals_fit_their_credits() RETURNS trigger LANGUAGE plpgsql AS $$"
        " BEGIN IF NEW.kind = 'reversal' AND NOT EXISTS (SELECT 1 FROM entries AS credit "
        "WHERE id = NEW.credit_id AND kind = 'credit' AND tenant_id = NEW.tenant_id AND "
        "amount_picousd - NEW.amount_picousd >= (SELECT coalesce(sum(amount_picousd), 0) FROM"
        " entries WHERE tenant_id = NEW.tenant_id AND kind != 'charge' AND credit_id = "
        "NEW.credit_id)) THEN RAISE integrity_constraint_violation USING MESSAGE = 'a "
        "reversal needs a credit that covers it'; END IF; RETURN NEW; END $$",
        "CREATE TRIGGER reversals_fit_their_credits BEFORE INSERT ON entries FOR EACH ROW "
        "EXECUTE FUNCTION reversals_fit_their_credits()",
    ],
}


def upgrade() -> None:
    op.create_table(
        "calls",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("route", sa.String(), nullable=False),
        sa.Column("key_id", sa.String(), nullable=True),
        sa.Column("model", sa.String(), nullable=True),
        sa.Column("version", sa.Integer(), nullable=True),
        sa.Column("tier", sa.String(), nullable=True),
        sa.Column("user", sa.String(), nullable=True),
        sa.Column("metadata", sa.JSON(), nullable=True),
        sa.Column("status", sa.Integer(), nullable=False),
        sa.Column("outcome", sa.String(), nullable=False),
        sa.Column("error_code", sa.String(), nullable=True),
        sa.Column("finish_reason", sa.String(), nullable=True),
        sa.Column("worker", sa.String(), nullable=True),
        sa.Column("failovers", sa.Integer(), nullable=False),
        sa.Column("cold", sa.Boolean(), nullable=True),
        sa.Column("queue_ms", sa.Double(), nullable=True),
        sa.Column("load_ms", sa.Double(), nullable=True),
        sa.Column("prefill_ms", sa.Double(), nullable=True),
        sa.Column("ttft_ms", sa.Double(), nullable=True),
        sa.Column("total_ms", sa.Double(), nullable=False),
        sa.Column("slo_met", sa.Boolean(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("calls_pk")),
    )
    op.create_index(op.f("calls_tenant_id_id_index"), "calls", ["tenant_id", "id"], unique=False)
    op.create_index(
        op.f("calls_tenant_id_outcome_id_index"),
        "calls",
        ["tenant_id", "outcome", "id"],
        unique=False,
    )
    op.create_table(
        "drained_workers",
        sa.Column("name", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("drained_workers_pk")),
    )
    op.create_table(
        "usage_tags",
        sa.Column("request_id", sa.String(), nullable=False),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("day", sa.Date(), nullable=False),
        sa.Column("user", sa.String(), nullable=True),
        sa.Column("metadata", sa.JSON(), nullable=True),
        sa.PrimaryKeyConstraint("request_id", name=op.f("usage_tags_pk")),
    )
    op.create_index(
        op.f("usage_tags_tenant_id_day_index"), "usage_tags", ["tenant_id", "day"], unique=False
    )
    op.create_table(
        "credit_alerts",
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["tenant_id"], ["accounts.tenant_id"], name=op.f("credit_alerts_tenant_id_fk")
        ),
        sa.PrimaryKeyConstraint("tenant_id", name=op.f("credit_alerts_pk")),
    )
    op.add_column("accounts", sa.Column("low_credit_picousd", sa.BigInteger(), nullable=True))
    op.add_column("backbones", sa.Column("report", sa.JSON(), nullable=True))
    op.add_column("entries", sa.Column("credit_id", sa.String(), nullable=True))
    op.add_column("functions", sa.Column("split", sa.JSON(), nullable=True))
    op.add_column("functions", sa.Column("keep_versions", sa.Integer(), nullable=True))
    op.add_column("gateways", sa.Column("held_choices", sa.Integer(), nullable=True))
    op.add_column("keys", sa.Column("functions", sa.JSON(), nullable=True))
    op.create_index(
        op.f("usage_records_tenant_id_day_index"),
        "usage_records",
        ["tenant_id", "day"],
        unique=False,
    )
    op.add_column("versions", sa.Column("labels", sa.JSON(), nullable=True))
    op.add_column("versions", sa.Column("deployed_by", sa.String(), nullable=True))
    op.add_column("versions", sa.Column("files_digest", sa.String(), nullable=True))
    for statement in GUARDS[op.get_bind().dialect.name]:
        op.get_bind().exec_driver_sql(statement)
