"""Configuration by gin. No other part of laminax imports it."""

from laminax.config.bindings import bind, import_file, isolated
from laminax.config.parsing import parse, shipped
from laminax.config.registry import configurable

__all__ = ["bind", "configurable", "import_file", "isolated", "parse", "shipped"]
