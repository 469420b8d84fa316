"""Deploy to a Sublet server from Python. The names here are the public ones."""

import importlib
from typing import TYPE_CHECKING

from sublet_client.errors import (
    Conflict,
    Forbidden,
    InsufficientQuota,
    InvalidInput,
    NotFound,
    Overloaded,
    SubletError,
    TooLarge,
    Unauthorized,
    Unavailable,
)

if TYPE_CHECKING:
    from sublet_client.api import Client, Deployment, Usage
else:

    def __getattr__(name):
        """Every process of a server imports this package, and none should wait for the API."""
        if name not in __all__:
            raise AttributeError(f"sublet_client has no {name!r}.")
        return getattr(importlib.import_module("sublet_client.api"), name)


__version__ = "0.2.0"
__all__ = [
    "Client",
    "Conflict",
    "Deployment",
    "Forbidden",
    "InsufficientQuota",
    "InvalidInput",
    "NotFound",
    "Overloaded",
    "SubletError",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "Usage",
]
