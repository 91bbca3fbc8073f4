"""Architectures: functions that return combinators."""

from laminax.models.mlp import MLP
from laminax.models.transformer import Transformer, TransformerDecoder, TransformerEncoder, TransformerLM

__all__ = ["MLP", "Transformer", "TransformerDecoder", "TransformerEncoder", "TransformerLM"]
