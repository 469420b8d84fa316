"""Options that the commands which read the server's settings share."""

import os
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace
from typer import Option

from sublet.settings import DeviceName, Settings
from sublet_client.config import CONFIG_VARIABLE
from sublet_client.rest import given

Data = Annotated[str | None, Option(metavar="DIR", help="The data folder.  [default: .sublet]")]
Device = Annotated[DeviceName | None, Option(help="The workers' back end.  [default: auto]")]
Config = Annotated[
    Path | None, Option(metavar="FILE", help="Settings in TOML. SUBLET_* variables overrule them.")
]


def read_settings(config: Path | None, **flags: object) -> Settings:
    """A flag overrules its variable, and that overrules the file."""
    if config:
        os.environ[CONFIG_VARIABLE] = str(config)
    return replace(Settings.from_environment(), **given(**flags))
