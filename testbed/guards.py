"""What the database itself refuses, whatever the code above it does.

The revisions carry their own copy of these triggers, and a test checks that against this list.

A list that may grow, such as the kinds of entry, belongs here and not in a CHECK: a revision can
replace a trigger at once, while SQLite changes a CHECK only by copying its whole table.
"""

from typing import NamedTuple

APPEND_ONLY = ("entries", "usage_records", "invoices")
KEPT = (*APPEND_ONLY, "holds", "price_rules")
HOLD_TERMS = "id, tenant_id, key_id, gateway_id, target_id, amount_picousd, created_at"
RULE_TERMS = (
    "tenant_id, backbone, tier, input_picousd, cached_picousd, output_picousd, "
    "multiplier_percent, effective_at, created_at"
)


class Guard(NamedTuple):
    name: str
    event: str
    message: str
    condition: str = "TRUE"


GUARDS = [
    *(Guard(f"{t}_never_change", f"UPDATE ON {t}", f"{t} never change") for t in APPEND_ONLY),
    *(Guard(f"{t}_stay", f"DELETE ON {t}", f"{t} are kept") for t in KEPT),
    Guard("holds_start_open", "INSERT ON holds", "a hold starts open", "NEW.state != 'open'"),
    Guard(
        "holds_have_known_endings",
        "UPDATE ON holds",
        "a hold is posted, voided or expired",
        "NEW.state NOT IN ('posted', 'voided', 'expired')",
    ),
    Guard(
        "holds_end_once",
        "UPDATE ON holds",
        "a hold ends once, unless a late charge follows its expiry",
        "OLD.state != 'open' AND NOT (OLD.state = 'expired' AND NEW.state = 'posted')",
    ),
    Guard("holds_keep_terms", f"UPDATE OF {HOLD_TERMS} ON holds", "a hold keeps its terms"),
    Guard("rules_keep_terms", f"UPDATE OF {RULE_TERMS} ON price_rules", "a rule keeps its terms"),
    Guard(
        "entries_have_known_sides",
        "INSERT ON entries",
        "an entry is a credit, a charge, a refund or a reversal",
        "NOT (NEW.kind = 'credit' AND NEW.debit_account = 'funding' AND "
        "NEW.credit_account = 'wallet' OR NEW.kind = 'charge' AND NEW.debit_account = 'wallet' AND "
        "NEW.credit_account = 'revenue' OR NEW.kind = 'refund' AND NEW.debit_account = 'revenue' "
        "AND NEW.credit_account = 'wallet' OR NEW.kind = 'reversal' AND "
        "NEW.debit_account = 'wallet' AND NEW.credit_account = 'funding')",
    ),
    Guard(
        "reversals_fit_their_credits",
        "INSERT ON entries",
        "a reversal needs a credit that covers it",
        "NEW.kind = 'reversal' AND NOT EXISTS (SELECT 1 FROM entries AS credit WHERE "
        "id = NEW.credit_id AND kind = 'credit' AND tenant_id = NEW.tenant_id AND "
        "amount_picousd - NEW.amount_picousd >= (SELECT coalesce(sum(amount_picousd), 0) "
        "FROM entries WHERE tenant_id = NEW.tenant_id AND kind != 'charge' AND "
        "credit_id = NEW.credit_id))",
    ),
    Guard(
        "charges_fit_their_holds",
        "INSERT ON entries",
        "a charge needs a posted hold that covers it",
        "NEW.kind = 'charge' AND NOT EXISTS (SELECT 1 FROM holds WHERE id = NEW.id AND "
        "tenant_id = NEW.tenant_id AND state = 'posted' AND amount_picousd >= NEW.amount_picousd)",
    ),
    Guard(
        "refunds_fit_their_charges",
        "INSERT ON entries",
        "a refund needs a charge that covers it",
        "NEW.kind = 'refund' AND NOT EXISTS (SELECT 1 FROM entries AS charge WHERE "
        "id = NEW.request_id AND kind = 'charge' AND tenant_id = NEW.tenant_id AND "
        "amount_picousd - NEW.amount_picousd >= (SELECT coalesce(sum(amount_picousd), 0) "
        "FROM entries WHERE tenant_id = NEW.tenant_id AND kind != 'charge' AND "
        "request_id = NEW.request_id))",
    ),
    Guard(
        "invoiced_days_take_no_entries",
        "INSERT ON entries",
        "the month is invoiced",
        "NEW.day < (SELECT open_day FROM accounts WHERE tenant_id = NEW.tenant_id)",
    ),
    Guard(
        "invoiced_days_stay_closed",
        "UPDATE OF open_day ON accounts",
        "an invoiced month stays closed",
        "NEW.open_day < OLD.open_day",
    ),
]


def statements(dialect: str) -> list[str]:
    """They make triggers, whose refusals are integrity errors on either database."""
    return _postgresql() if dialect == "postgresql" else _sqlite()


def _sqlite() -> list[str]:
    return [
        f"CREATE TRIGGER {name} BEFORE {event} WHEN {condition} "
        f"BEGIN SELECT RAISE(ABORT, '{message}'); END"
        for name, event, message, condition in GUARDS
    ]


def _postgresql() -> list[str]:
    """The condition goes in a function, since a trigger's own cannot hold a query."""
    made = []
    for name, event, message, condition in GUARDS:
        made += [
            f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
            f"IF {condition} THEN RAISE integrity_constraint_violation "
            f"USING MESSAGE = '{message}'; END IF; RETURN NEW; END $$",
            f"CREATE TRIGGER {name} BEFORE {event} FOR EACH ROW EXECUTE FUNCTION {name}()",
        ]
    return made + [
        f"CREATE TRIGGER {t}_stay_whole BEFORE TRUNCATE ON {t} EXECUTE FUNCTION {t}_stay()"
        for t in KEPT
    ]
