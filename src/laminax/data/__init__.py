"""Streams of examples, and the files that they come from."""

from laminax.data import inputs
from laminax.data.batching import Batch, BucketByLength, UnBatch, batch, bucket_by_length
from laminax.data.buffers import Prefetch, Shuffle, shuffle
from laminax.data.combinators import Parallel, Serial
from laminax.data.feeds import Inputs, batcher, make_inputs
from laminax.data.sources import Examples
from laminax.data.text import text_inputs
from laminax.data.transforms import (
    AddLossWeights,
    AppendValue,
    CastTo,
    ConcatenateToLMInput,
    FilterByLength,
    Log,
    Map,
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
    "Examples",
    "FilterByLength",
    "Inputs",
    "Log",
    "Map",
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
    "inputs",
    "make_inputs",
    "shuffle",
    "text_inputs",
]
