"""An invoice for a spreadsheet, and for printing. Names and ids stay text in both."""

import csv
import html
import io
from collections.abc import Iterable, Sequence

import msgspec

from sublet.billing.accounts import utc_day
from sublet.billing.invoices import Invoice, Rate

USAGE = ("model", "tier", *Rate.__struct_fields__)
COLUMNS = ("invoice", "kind", "day", "id", "request_id", *USAGE, "credit_id")
PRINTED = (*(name for name in USAGE if name != "amount"), "amount")
FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # with their full-width forms
STYLE = """
body { font: 14px/1.5 system-ui, sans-serif; max-width: 68em; margin: 2em auto; padding: 0 1em }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em .5em; border-bottom: 1px solid #ccc; text-align: right }
td { white-space: nowrap } h1, p { overflow-wrap: anywhere }
th:first-child, td:first-child { text-align: left; white-space: normal; overflow-wrap: anywhere }
td:first-child { min-width: 7em } @media print { table { font-size: 10px } body { padding: 0 } }
tr { break-inside: avoid } h2 { break-after: avoid }
@page { size: landscape; margin: 1.5cm }
"""


def as_csv(invoice: Invoice) -> str:
    """A row for each line, refund and credit, and then for each sum."""
    parts = {"usage": _usage(invoice), "refund": invoice.refunds, "credit": invoice.credits}
    rows = [
        {"kind": kind} | item
        for kind, items in msgspec.to_builtins(parts).items()
        for item in items
    ]
    rows += [{"kind": kind, "amount": amount} for kind, amount in _sums(invoice)]
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, quoting=csv.QUOTE_ALL)
    writer.writeheader()
    for row in rows:
        cells = row | {"invoice": invoice.number}
        writer.writerow({k: v if k == "amount" else _inert(v) for k, v in cells.items()})
    return text.getvalue()


def as_html(invoice: Invoice) -> str:
    title = html.escape(f"Invoice {invoice.number}{'' if invoice.final else ', so far'}")
    issued = "Issued" if invoice.final else "As it stood"
    about = (
        f"For {invoice.tenant}, for {invoice.month} (UTC). {issued} on "
        f"{utc_day(invoice.issued_at)}. Amounts are in {invoice.currency}, and prices are per "
        "million tokens."
    )
    refunds = [(each.id, each.request_id, each.day, each.amount) for each in invoice.refunds]
    credits = [
        (f"Reversal of {each.credit_id}" if each.credit_id else each.id, each.day, each.amount)
        for each in invoice.credits
    ]
    usage = [[row.get(name, "") for name in PRINTED] for row in _usage(invoice)]
    sums = [(_label(kind), amount) for kind, amount in _sums(invoice)]
    tables = (
        _table("Usage", PRINTED, usage),
        _table("Refunds", ("id", "request", "day", "amount"), refunds),
        _table("Credits", ("id", "day", "amount"), credits),
        _table("Summary", ("", "amount"), sums),
    )
    return (
        f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>{title}</title>\n'
        f"<style>{STYLE}</style>\n<h1>{title}</h1>\n<p>{html.escape(about)}</p>\n{''.join(tables)}"
        "<p>The total is the charges less the refunds, rounded to cents.</p>\n</html>\n"
    )


def _usage(invoice: Invoice) -> list[dict[str, object]]:
    """A line has a row for each set of prices that it was charged at."""
    rows = []
    for line in msgspec.to_builtins(invoice.lines):
        rates = line.pop("rates")
        rows += [line | rate for rate in rates or [{}]]
    return rows


def _sums(invoice: Invoice) -> list[tuple[str, str]]:
    names = ("opening_balance", "credited", "charged", "refunded", "closing_balance", "total")
    return [(name, getattr(invoice, name)) for name in names]


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def _table(title: str, headings: Iterable[str], rows: Sequence[Iterable[object]]) -> str:
    if not rows:
        return ""
    head, body = _row("th", map(_label, headings)), "".join(_row("td", row) for row in rows)
    return f"<h2>{title}</h2>\n<table>\n<thead>{head}</thead>\n{body}</table>\n"


def _row(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(str(cell))}</{tag}>' for cell in cells)}</tr>\n"


def _label(name: str) -> str:
    return name.replace("_", " ").capitalize()
