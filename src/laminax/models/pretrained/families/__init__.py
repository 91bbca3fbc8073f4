"""A file for each family: its architecture, its settings, its weights' names and its tokenizer's defaults."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")  # Each registers its family.
