"""Deploy to a Sublet server from Python. The names here are the public ones."""

from sublet_client.api import Client, Deployment, Usage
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

__version__ = "0.1.0"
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
