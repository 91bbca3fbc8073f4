"""Configuration by gin. No other part of laminax imports it."""

from laminax.config.registry import configurable

__all__ = ["configurable"]
