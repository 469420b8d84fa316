"""Every table. Times are Unix seconds, and money is whole picodollars.

The migrations create the same, and add the ledger's triggers.
"""

from sublet.store.tables import (
    batches,
    calls,
    functions,
    jobs,
    ledger,
    responses,
    row_sizes,
    tenancy,
)
from sublet.store.tables.base import metadata

__all__ = [
    "batches",
    "calls",
    "functions",
    "jobs",
    "ledger",
    "metadata",
    "responses",
    "row_sizes",
    "tenancy",
]
