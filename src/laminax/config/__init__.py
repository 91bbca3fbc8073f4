"""Configuration by gin. No other part of laminax imports it."""

from laminax.config.bindings import bind, isolated
from laminax.config.importing import import_file
from laminax.config.parsing import parse, shipped
from laminax.config.registry import configurable

__all__ = ["bind", "configurable", "import_file", "isolated", "parse", "shipped"]
