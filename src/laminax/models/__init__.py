"""Architectures: functions that return combinators."""

from laminax.models.mlp import MLP
from laminax.models.transformer import TransformerLM

__all__ = ["MLP", "TransformerLM"]
