"""The stream stages and `Inputs`, under the module name that Trax programs import."""

from laminax.data.batching import Batch, BucketByLength, UnBatch, batch, bucket_by_length
from laminax.data.combinators import Parallel, Prefetch, Serial, Shuffle, shuffle
from laminax.data.feeds import Inputs, batcher, make_inputs
from laminax.data.transforms import (
    AddLossWeights,
    AppendValue,
    CastTo,
    ConcatenateToLMInput,
    FilterByLength,
    Log,
    PadToLength,
    TruncateToLength,
    add_loss_weights,
)

__all__ = [
    "AddLossWeights",
    "AppendValue",
    "Batch",
    "BucketByLength",
    "CastTo",
    "ConcatenateToLMInput",
    "FilterByLength",
    "Inputs",
    "Log",
    "PadToLength",
    "Parallel",
    "Prefetch",
    "Serial",
    "Shuffle",
    "TruncateToLength",
    "UnBatch",
    "add_loss_weights",
    "batch",
    "batcher",
    "bucket_by_length",
    "make_inputs",
    "shuffle",
]
