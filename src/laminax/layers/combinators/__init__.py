"""Layers that arrange other layers, and the values on the stack."""

from laminax.layers.combinators.composition import (
    Bidirectional,
    Branch,
    Composite,
    Parallel,
    Residual,
    Serial,
    SerialWithSideOutputs,
)
from laminax.layers.combinators.control import Chunk, Cond, Scan
from laminax.layers.combinators.routing import (
    Add,
    Concatenate,
    Drop,
    Dup,
    FlattenList,
    Gate,
    Multiply,
    Select,
    Split,
    SubtractTop,
    Swap,
)
from laminax.layers.combinators.wrappers import Accelerate, BatchLeadingAxes, Cache, Remat

__all__ = [
    "Accelerate",
    "Add",
    "BatchLeadingAxes",
    "Bidirectional",
    "Branch",
    "Cache",
    "Chunk",
    "Composite",
    "Concatenate",
    "Cond",
    "Drop",
    "Dup",
    "FlattenList",
    "Gate",
    "Multiply",
    "Parallel",
    "Remat",
    "Residual",
    "Scan",
    "Select",
    "Serial",
    "SerialWithSideOutputs",
    "Split",
    "SubtractTop",
    "Swap",
]
