"""The ops, by family: their maths and the checks on their arguments. Importing a family registers it."""

import importlib
import pkgutil

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
