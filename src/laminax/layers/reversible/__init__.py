"""Layers whose inputs follow from their outputs, so that training need not keep them."""

# ruff: noqa: F401 - The public path of these names is `laminax.layers`.
from laminax.layers.reversible.serial import ReversibleSerial
from laminax.layers.reversible.steps import (
    ReversibleHalfResidual,
    ReversibleLayer,
    ReversibleSelect,
    ReversibleSwap,
)
