"""Layers whose inputs follow from their outputs, so that training need not keep them."""

from laminax.layers.reversible.serial import ReversibleSerial
from laminax.layers.reversible.steps import (
    ReversibleHalfResidual,
    ReversibleLayer,
    ReversibleSelect,
    ReversibleSwap,
)

__all__ = [
    "ReversibleHalfResidual",
    "ReversibleLayer",
    "ReversibleSelect",
    "ReversibleSerial",
    "ReversibleSwap",
]
