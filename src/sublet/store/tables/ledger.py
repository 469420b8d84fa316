"""Money and usage."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Date,
    Double,
    ForeignKey,
    Index,
    Integer,
    String,
    Table,
    UniqueConstraint,
    text,
)

from sublet.store.tables.base import Serial, metadata

gateways = Table(
    "gateways",
    metadata,
    Column("id", String, primary_key=True),  # new at each start
    Column("seat", String),  # the same after a restart; null where nothing ensures that
    Column("beats", BigInteger, nullable=False),
    Column("held_choices", Integer),  # that wait there for a worker
)

accounts = Table(
    "accounts",
    metadata,
    Column("tenant_id", ForeignKey("tenants.id"), primary_key=True),
    Column("balance_picousd", BigInteger, nullable=False),
    Column("held_picousd", BigInteger, nullable=False),
    Column("monthly_limit_picousd", BigInteger),  # null for a prepaid account
    # What a prepaid account lacks, after a late charge or the end of postpaid terms.
    Column("overdraft_picousd", BigInteger, nullable=False),
    Column("open_day", Date, nullable=False),  # every day before it is invoiced
    Column("records", BigInteger, nullable=False),  # how many usage records it has
    Column("low_credit_picousd", BigInteger),  # null for the server's setting
    CheckConstraint(
        "0 <= held_picousd AND (monthly_limit_picousd IS NOT NULL OR "
        "held_picousd - overdraft_picousd <= balance_picousd)",
        "never_overspent",
    ),
)

holds = Table(
    "holds",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant_id", ForeignKey("accounts.tenant_id"), nullable=False),
    Column("key_id", String, nullable=False),
    Column("gateway_id", String, nullable=False),
    Column("target_id", String, nullable=False),
    Column("amount_picousd", BigInteger, nullable=False),
    Column("state", String, nullable=False),
    Column("created_at", Double, nullable=False),
    CheckConstraint("amount_picousd >= 0", "hold_amount"),
    Index(
        "open_holds",
        "key_id",
        sqlite_where=text("state = 'open'"),
        postgresql_where=text("state = 'open'"),
    ),
)

# A row is both sides of a transfer between two of a tenant's accounts, so it cannot be lopsided.
entries = Table(
    "entries",
    metadata,
    Column("sequence", Serial, primary_key=True),
    Column("tenant_id", ForeignKey("accounts.tenant_id"), nullable=False),
    Column("kind", String, nullable=False),
    Column("id", String, nullable=False),  # the caller's; a charge has its hold's
    Column("debit_account", String, nullable=False),
    Column("credit_account", String, nullable=False),
    Column("amount_picousd", BigInteger, nullable=False),
    Column("request_id", String),  # the charge that a refund returns
    Column("credit_id", String),  # the credit that a reversal takes back
    Column("day", Date, nullable=False),  # decides the invoice
    Column("created_at", Double, nullable=False),
    UniqueConstraint("id", "kind", "tenant_id"),
    CheckConstraint("amount_picousd >= 0", "entry_amount"),
    Index(
        "credits_and_refunds",
        "tenant_id",
        "day",
        sqlite_where=text("kind != 'charge'"),
        postgresql_where=text("kind != 'charge'"),
    ),
)

usage_records = Table(
    "usage_records",
    metadata,
    # Both count from 1 with no gap, in the order of commits: among all records, and the tenant's.
    Column("position", Serial, primary_key=True, autoincrement=False),
    Column("tenant_position", BigInteger, nullable=False),
    Column("request_id", ForeignKey("holds.id"), nullable=False, unique=True),
    Column("tenant_id", String, nullable=False),
    Column("key_id", String, nullable=False),
    Column("model", String, nullable=False),
    Column("version", Integer),
    Column("worker", String),
    Column("tier", String, nullable=False),
    Column("input_picousd", BigInteger, nullable=False),
    Column("cached_picousd", BigInteger, nullable=False),
    Column("output_picousd", BigInteger, nullable=False),
    Column("multiplier_percent", Integer, nullable=False),
    Column("cold", Boolean),
    Column("queue_ms", Double),
    Column("load_ms", Double),
    Column("prefill_ms", Double),
    Column("ttft_ms", Double),
    Column("total_ms", Double),
    Column("slo_met", Boolean),  # null for a call that was cut short
    Column("input_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("cost_picousd", BigInteger, nullable=False),
    Column("day", Date, nullable=False),
    Column("created_at", Double, nullable=False),
    CheckConstraint(
        "0 <= cached_tokens AND cached_tokens <= input_tokens AND 0 <= output_tokens",
        "usage_tokens",
    ),
    UniqueConstraint("tenant_id", "tenant_position"),
    Index(None, "tenant_id", "day"),
)

# Apart from the records, which are kept for ever: these may name people.
usage_tags = Table(
    "usage_tags",
    metadata,
    Column("request_id", String, primary_key=True),
    Column("tenant_id", String, nullable=False),
    Column("day", Date, nullable=False),
    Column("user", String),
    Column("metadata", JSON),
    Index(None, "tenant_id", "day"),
)

# One row. A writer keeps it locked until its commit, which a database sequence would not do.
usage_feed = Table(
    "usage_feed",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("position", BigInteger, nullable=False),
)

daily_usage = Table(
    "daily_usage",
    metadata,
    Column("tenant_id", String, primary_key=True),
    Column("day", Date, primary_key=True),
    Column("model", String, primary_key=True),
    Column("key_id", String, primary_key=True),
    Column("tier", String, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("cost_picousd", BigInteger, nullable=False),
)

# What limits and budgets count. A sum stops at the largest limit, so it cannot overflow.
monthly_spending = Table(
    "monthly_spending",
    metadata,
    Column("tenant_id", String, primary_key=True),
    Column("month", Date, primary_key=True),  # its first day
    Column("key_id", String, primary_key=True, index=True),
    Column("spent_picousd", BigInteger, nullable=False),
)

budgets = Table(
    "budgets",
    metadata,
    Column("key_id", String, primary_key=True),
    Column("tenant_id", ForeignKey("accounts.tenant_id"), nullable=False, index=True),
    Column("amount_picousd", BigInteger, nullable=False),
    Column("period", String, nullable=False),
)

# A null tenant, backbone or tier stands for all. The three prices are null together.
price_rules = Table(
    "price_rules",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("tenant_id", ForeignKey("accounts.tenant_id")),
    Column("backbone", String),
    Column("tier", String),
    Column("input_picousd", BigInteger),
    Column("cached_picousd", BigInteger),
    Column("output_picousd", BigInteger),
    Column("multiplier_percent", Integer),
    Column("effective_at", Double, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("withdrawn_at", Double),
)

invoices = Table(
    "invoices",
    metadata,
    Column("tenant_id", ForeignKey("accounts.tenant_id"), primary_key=True),
    Column("month", Date, primary_key=True),  # its first day
    Column("document", String, nullable=False),  # JSON, which states its format
)

# A row for as long as a tenant's credit is low, so that the webhook hears of that once.
credit_alerts = Table(
    "credit_alerts",
    metadata,
    Column("tenant_id", ForeignKey("accounts.tenant_id"), primary_key=True),
    Column("id", String, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("due_at", Double),  # null once it is delivered
    Column("created_at", Double, nullable=False),
)
