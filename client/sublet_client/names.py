"""The names of tenants, backbones and functions, which appear in URLs and in `model`."""

import re

from sublet_client import limits
from sublet_client.errors import InvalidInput

NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{limits.MAX_NAME_CHARS - 1}}}")


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InvalidInput(
            f"name must be 1 to {limits.MAX_NAME_CHARS} letters, digits, dots, dashes or "
            "underscores, and start with a letter or digit.",
            param="name",
        )
