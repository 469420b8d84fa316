"""The families that Sublet serves: each module here is one, and names it `FAMILY`."""

import importlib
import pkgutil

from sublet.models.family import Family

_MODULES = (
    importlib.import_module(f"{__name__}.{one.name}") for one in pkgutil.iter_modules(__path__)
)
FAMILIES: dict[str, type[Family]] = {one.FAMILY.model_type: one.FAMILY for one in _MODULES}
