"""The files in TOML that an operator writes."""

import os
import tomllib
from pathlib import Path
from typing import Any

from sublet_client.errors import InvalidInput
from sublet_client.limits import MAX_CONFIG_BYTES

CONFIG_VARIABLE = "SUBLET_CONFIG"


def setting(name: str) -> str:
    """From its variable, or else from the server's file of settings. Empty if neither has it."""
    if value := os.environ.get(f"SUBLET_{name.upper()}"):
        return value
    path = os.environ.get(CONFIG_VARIABLE)
    return str(read_toml(Path(path), MAX_CONFIG_BYTES).get(name, "")) if path else ""


def read_toml(path: Path, max_bytes: int) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise InvalidInput(f"{path} is larger than {max_bytes:,} bytes.")
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not in UTF-8, as TOML must be. Save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} cannot be read as TOML: {error}.") from None
