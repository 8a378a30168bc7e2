"""The ops, by family: their maths and the checks on their arguments. Importing a family registers it."""

import importlib
import pkgutil

from tritops.runtime.process.garbage import without_collection
from tritops.runtime.triton_private import reading_sources_quickly

with without_collection(), reading_sources_quickly():
    for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(_family.name)
